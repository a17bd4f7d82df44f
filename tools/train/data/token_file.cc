#include "tools/train/data/token_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "config/text.h"
#include "optireduce/error.h"
#include "tools/launch/descriptor.h"
#include "tools/train/data/scramble.h"
#include "tools/train/settings/spelling.h"

namespace optireduce::train {
namespace {

/// llm.c's header is 256 int32, of which the first three are a magic number, a version and a count.
struct HeaderKind {
  std::int32_t magic;
  std::int32_t version;
  TokenFormat format;
};
constexpr std::array<HeaderKind, 2> kHeaderKinds{
    {{20240520, 1, TokenFormat::kU16}, {20240801, 7, TokenFormat::kU32}}};
constexpr std::size_t kHeaderBytes = 256 * sizeof(std::int32_t);

/// How many tokens a guess about the whole file rests on.
constexpr std::int64_t kGlance = 1024;

template <class Word>
Word word_at(std::string_view bytes, std::size_t index) {
  Word word{};
  std::memcpy(&word, &bytes[index * sizeof(Word)], sizeof(Word));
  return word;
}

template <class Word>
void widen(std::string_view bytes, std::int64_t first, std::span<std::int64_t> tokens) {
  for (std::size_t i = 0; i < tokens.size(); ++i) tokens[i] = word_at<Word>(bytes, first + i);
}

}  // namespace

TokenFile::TokenFile(std::filesystem::path path, std::optional<TokenFormat> format)
    : path_(std::move(path)) {
  map();
  has_header_ = read_header(format);
  if (has_header_) return;
  if (format) {
    format_ = *format;
  } else {
    guess_format();
  }
  if (body_.size() % token_bytes() == 0) return;
  refuse("is cut short: " + std::to_string(body_.size()) + " bytes are not a whole number of " +
         name_of(format_, kTokenFormatNames) + " tokens" +
         (body_.size() % 2 == 0 ? ". If it holds u16, add --token-format u16" : ""));
}

void TokenFile::map() {
  const auto fail = [&] { refuse(std::string("cannot be read: ") + std::strerror(errno)); };
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const tools::Descriptor file(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status {};
  if (file.fd() < 0 || fstat(file.fd(), &status) != 0) fail();
  if (!S_ISREG(status.st_mode)) refuse("is a folder, a pipe or a device, but must be one file");
  const std::size_t length = status.st_size;
  if (length == 0) refuse("is empty");
  void* const start = mmap(nullptr, length, PROT_READ, MAP_PRIVATE, file.fd(), 0);
  if (start == MAP_FAILED) fail();
  mapping_ = {start, [length](void* mapped) { munmap(mapped, length); }};
  body_ = {static_cast<const char*>(start), length};
}

bool TokenFile::read_header(std::optional<TokenFormat> expected) {
  if (body_.size() < sizeof(std::int32_t)) return false;
  const auto* const kind =
      std::ranges::find(kHeaderKinds, word_at<std::int32_t>(body_, 0), &HeaderKind::magic);
  if (kind == kHeaderKinds.end()) return false;
  if (body_.size() < kHeaderBytes) refuse("is cut short inside its llm.c header");
  const auto version = word_at<std::int32_t>(body_, 1);
  const std::int64_t count = word_at<std::uint32_t>(body_, 2);
  if (version != kind->version) {
    refuse("has an llm.c header of version " + std::to_string(version) + ", not " +
           std::to_string(kind->version));
  }
  format_ = kind->format;
  if (expected && *expected != format_) {
    refuse("has an llm.c header that says " + name_of(format_, kTokenFormatNames) +
           ": leave out --token-format");
  }
  body_.remove_prefix(kHeaderBytes);
  if (std::ssize(body_) != count * token_bytes()) {
    refuse(std::string(size() < count ? "is cut short" : "is too long") + ": its header counts " +
           std::to_string(count) + " " + name_of(format_, kTokenFormatNames) + " tokens, but " +
           std::to_string(body_.size()) + " bytes follow");
  }
  if (count == 0) refuse("is empty after its header");
  return true;
}

void TokenFile::guess_format() {
  if (detail::to_lower(path_.extension().string()) == ".bin") {
    format_ = TokenFormat::kU32;
  } else if (body_.substr(0, kGlance).find('\0') != std::string_view::npos) {
    refuse("is not named .bin, and is not plain text: say what it holds with --token-format");
  }
}

void TokenFile::read(std::int64_t first, std::span<std::int64_t> tokens) const {
  if (first < 0 || std::ssize(tokens) > size() - first) refuse("was read past its end");
  switch (format_) {
    case TokenFormat::kText:
      return widen<std::uint8_t>(body_, first, tokens);
    case TokenFormat::kU16:
      return widen<std::uint16_t>(body_, first, tokens);
    case TokenFormat::kU32:
      return widen<std::uint32_t>(body_, first, tokens);
  }
}

std::string TokenFile::fingerprint() const {
  std::uint64_t hash = 0;
  const std::int64_t stride = (size() + kGlance - 1) / kGlance;
  for (std::int64_t at = 0; at < size(); at += stride) {
    std::int64_t token = 0;
    read(at, {&token, 1});
    hash = scramble(hash, token);
  }
  return std::to_string(size()) + " tokens with the hash " + std::to_string(hash % 1'000'000'000);
}

void TokenFile::check_ids(std::int64_t vocab_size, int part, int parts) const {
  if (vocab_size >= std::int64_t{1} << 8 * token_bytes()) return;
  const std::int64_t share = (size() + parts - 1) / parts;
  const std::int64_t end = std::min(size(), share * (part + 1));
  std::vector<std::int64_t> tokens;
  for (std::int64_t first = share * part; first < end; first += std::ssize(tokens)) {
    tokens.resize(std::min(4 * kGlance, end - first));
    read(first, tokens);
    const auto past = std::ranges::find_if(tokens, [&](auto id) { return id >= vocab_size; });
    if (past == tokens.end()) continue;
    const bool may_be_narrower = format_ == TokenFormat::kU32 && !has_header_ && *past >> 16 != 0;
    refuse("has the id " + std::to_string(*past) + " at token " +
           std::to_string(first + (past - tokens.begin())) + ", but vocab_size is " +
           std::to_string(vocab_size) +
           (may_be_narrower ? ". It was read as u32: for u16 or text, add --token-format"
            : format_ == TokenFormat::kText ? ". Text is read as bytes, which take 256"
                                            : ""));
  }
}

bool TokenFile::looks_wider() const {
  if (format_ != TokenFormat::kU16 || has_header_ || size() < kGlance) return false;
  for (std::int64_t at = 1; at < kGlance; at += 2) {
    if (word_at<std::uint16_t>(body_, at) > 1) return false;  // Most vocabularies fit in 17 bits.
  }
  return true;
}

void TokenFile::refuse(const std::string& problem) const {
  throw Error(name() + " " + problem);
}

}  // namespace optireduce::train
