// The input is a checkpoint: after "R", raw. Otherwise its first line is the header and the rest
// the tensors, and the length and the checksum are made right, so that they stop nothing.

#include <array>
#include <cinttypes>
#include <cstdio>
#include <optional>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "sharding/formats/checkpoint_file.h"
#include "tests/fuzz/fuzz.h"

namespace optireduce::fuzz {
namespace {

using sharding::detail::CheckpointReader;
using sharding::detail::Header;

constexpr std::size_t kLengthBytes = sizeof(std::uint64_t);

std::string sealed(std::string_view text) {
  const std::uint64_t header_bytes = std::min(text.find('\n'), text.size());
  std::string body = std::string(text).erase(header_bytes, 1);
  const std::string blank = R"("optireduce.checksum":"0000000000000000)";
  if (const std::size_t at = body.find(blank); at != std::string::npos) {
    std::array<char, 17> digits{};
    std::snprintf(digits.data(), digits.size(), "%016" PRIx64,
                  XXH3_64bits(body.data(), body.size()));
    body.replace(at + blank.size() - 16, 16, digits.data());
  }
  return std::string(reinterpret_cast<const char*>(&header_bytes), kLengthBytes) + body;
}

/// Loading allocates by the shapes, and reads by the offsets.
void check_tensors(const CheckpointReader& reader, std::string_view data) {
  std::size_t total_bytes = 0;
  for (const auto& [name, tensor] : reader.header().tensors) {
    double elements = 1;
    double span = 1;
    for (const std::int64_t size : tensor.shape) {
      elements *= size;
      span *= std::max<std::int64_t>(size, 1);
    }
    require(elements >= 0 && span <= 0x1p63, "a shape has strides that libtorch can hold");
    require(elements <= tensor.bytes && tensor.bytes <= 8 * elements, "a size fits its shape");
    total_bytes += tensor.bytes;
    require(total_bytes <= data.size(), "the tensors need no more memory than the file has bytes");
    std::string values(tensor.bytes, '\0');
    reader.read(tensor, values.data());
    require(values == data.substr(tensor.offset, tensor.bytes), "a tensor is read from its place");
  }
  require(total_bytes == data.size(), "every byte belongs to a tensor");
}

void check_round_trip(const Header& header) {
  const std::string text = header.text();
  require(Header::parse(text).text() == text, "a header is read as it was written");
}

}  // namespace

void check(Input input) {
  const std::string_view text = input.rest();
  std::string content = text.starts_with('R') ? std::string(text.substr(1)) : sealed(text);
  const std::string file = file_with(content);
  std::optional<CheckpointReader> reader;
  const auto opens = [&] { return succeeds([&] { reader.emplace(file).verify(); }, file); };
  if (!opens()) return;

  check_tensors(*reader, content.substr(kLengthBytes + reader->header_text().size()));
  check_round_trip(reader->header());

  const std::size_t bit = XXH3_64bits(content.data(), content.size()) % (8 * content.size());
  content[bit / 8] = static_cast<char>(content[bit / 8] ^ 1 << bit % 8);
  file_with(content);
  require(!opens(), "a flipped bit is noticed");
}

}  // namespace optireduce::fuzz
