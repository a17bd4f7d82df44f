// The input is a token file, after bytes that choose its format, the vocabulary, and whether to
// pad its first three words into llm.c's header. The file is mapped, where the sanitizer sees no
// bounds, so every token is compared with the bytes that it should come from.

#include <optional>
#include <vector>

#include "tests/fuzz/fuzz.h"
#include "tools/train/data/token_file.h"

namespace optireduce::fuzz {
namespace {

using train::TokenFile;
using train::TokenFormat;

constexpr std::size_t kHeaderBytes = 1024;

std::vector<std::int64_t> plain_reading(std::string_view content, TokenFormat format) {
  const auto magic = Input(content).take<std::uint32_t>();
  Input body(content.substr(magic == 20240520 || magic == 20240801 ? kHeaderBytes : 0));
  const std::size_t width = 1U << static_cast<int>(format);
  std::vector<std::int64_t> tokens;
  while (!body.empty()) {
    const std::string_view token = body.take_bytes(width);
    require(token.size() == width, "the last token is whole");
    tokens.push_back(Input(token).take<std::uint32_t>());
  }
  return tokens;
}

void check_ids(const TokenFile& file, std::int64_t largest, std::int64_t vocab_size, int parts) {
  bool pass = true;
  for (int part = 0; part < parts; ++part) {
    pass &= succeeds([&] { file.check_ids(vocab_size, part, parts); }, file.name());
  }
  require(pass == (largest < vocab_size), "some rank notices an id past the vocabulary");
}

}  // namespace

void check(Input input) {
  using enum TokenFormat;
  const auto format = input.pick<std::optional<TokenFormat>>({std::nullopt, kText, kU16, kU32});
  const std::int64_t vocab_size = std::int64_t{input.take<std::uint32_t>()} + 1;
  const int parts = input.pick({1, 2, 7});
  std::string content;
  if (input.pick({false, true})) content.assign(input.take_bytes(12)).resize(kHeaderBytes);
  content += input.rest();

  const std::string path = file_with(content);
  std::optional<TokenFile> opened;
  if (!succeeds([&] { opened.emplace(path, format); }, path)) return;
  const TokenFile& file = *opened;
  require(file.size() > 0 && format.value_or(file.format()) == file.format(), "it is as asked");

  std::vector<std::int64_t> tokens(file.size());
  file.read(0, tokens);
  require(tokens == plain_reading(content, file.format()), "the tokens are the file's");
  require(!succeeds([&] { file.read(1, tokens); }), "nothing is read past the end");
  require(!file.fingerprint().empty() && (!file.looks_wider() || tokens.at(1) <= 1),
          "a glance stays within the file");
  check_ids(file, std::ranges::max(tokens), vocab_size, parts);
}

}  // namespace optireduce::fuzz
