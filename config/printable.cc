#include "config/printable.h"

#include <bit>
#include <cstdint>

namespace optireduce::detail {
namespace {

bool is_shown(char32_t code) {
  const auto within = [code](char32_t first, char32_t last) {
    return code >= first && code <= last;
  };
  const bool control = code < ' ' || within(0x7F, 0x9F);
  // Line and paragraph separators, and the marks that reorder the text around them.
  const bool layout = within(0x2028, 0x202E) || within(0x2066, 0x2069);
  return !control && !layout && !within(0xD800, 0xDFFF) && code <= 0x10FFFF;
}

/// The length of the character that `text` starts with. Zero unless it is UTF-8, and safe to show.
std::size_t shown_bytes(std::string_view text) {
  const auto first = static_cast<std::uint8_t>(text.front());
  const std::size_t size = std::countl_one(first);
  if (size == 0) return is_shown(first) ? 1 : 0;
  if (size == 1 || size > 4 || size > text.size()) return 0;
  char32_t code = first & 0x7F >> size;
  for (const char next : text.substr(1, size - 1)) {
    if ((next & 0xC0) != 0x80) return 0;
    code = code << 6 | (next & 0x3F);
  }
  const char32_t least = size == 2 ? 0x80 : size == 3 ? 0x800 : 0x10000;  // Or it is overlong.
  return code >= least && is_shown(code) ? size : 0;
}

}  // namespace

std::string printable(std::string_view text) {
  constexpr std::size_t kLongest = 8 << 10;
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string shown;
  while (!text.empty() && shown.size() < kLongest) {
    if (const std::size_t size = shown_bytes(text)) {
      shown += text.substr(0, size);
      text.remove_prefix(size);
    } else {
      const auto byte = static_cast<std::uint8_t>(text.front());
      shown += {'\\', 'x', kHex[byte / 16], kHex[byte % 16]};
      text.remove_prefix(1);
    }
  }
  return text.empty() ? shown : shown + "...";
}

}  // namespace optireduce::detail
