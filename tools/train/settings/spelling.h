#pragma once

#include <optional>
#include <set>
#include <span>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace optireduce::train {

/// The known key that `typed` most likely stands for: misspelt, shortened, lengthened, or in the
/// wrong section. Nothing if none is close.
std::optional<std::string> likeliest_key(const std::string& typed,
                                         const std::set<std::string>& known);

/// "a, b and c".
std::string listed(const std::vector<std::string>& words, const std::string& conjunction = "and");

/// The parts, as a stream prints them.
template <class... Parts>
std::string joined(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class Enum>
std::string name_of(Enum value, std::span<const std::string_view> names) {
  return std::string(names[static_cast<std::size_t>(value)]);
}

}  // namespace optireduce::train
