#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string_view>

#include "tools/train/data/dataset.h"

namespace optireduce::train {

/// A token of each takes 1 << its value in bytes.
enum class TokenFormat : std::uint8_t { kText, kU16, kU32 };
inline constexpr std::array<std::string_view, 3> kTokenFormatNames{"text", "u16", "u32"};

/// A memory-mapped file of little-endian token ids, or of text whose bytes are the ids.
class TokenFile final : public Dataset {
 public:
  /// An llm.c header gives the format. Otherwise `format` does, or else the name: u32 for ".bin",
  /// and text for the rest. Throws an Error if the file is empty, cut short or not of that format.
  explicit TokenFile(std::filesystem::path path, std::optional<TokenFormat> format = {});

  std::string name() const override { return path_; }
  std::int64_t size() const override { return std::ssize(body_) / token_bytes(); }
  void read(std::int64_t first, std::span<std::int64_t> tokens) const override;
  std::string fingerprint() const override;

  TokenFormat format() const { return format_; }

  /// Throws an Error that names the first id past the vocabulary in one of `parts` equal parts.
  void check_ids(std::int64_t vocab_size, int part = 0, int parts = 1) const;

  /// Whether a file read as headerless u16 starts as u32 would, with every other token zero.
  bool looks_wider() const;

 private:
  void map();
  bool read_header(std::optional<TokenFormat> expected);
  void guess_format();
  int token_bytes() const { return 1 << static_cast<int>(format_); }
  [[noreturn]] void refuse(const std::string& problem) const;

  std::filesystem::path path_;
  std::shared_ptr<void> mapping_;
  std::string_view body_;
  TokenFormat format_ = TokenFormat::kText;
  bool has_header_ = false;
};

}  // namespace optireduce::train
