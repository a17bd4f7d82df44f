#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>

namespace optireduce::train {

inline constexpr std::size_t kMaxYamlBytes = 64 << 10;
inline constexpr std::size_t kMaxYamlDepth = 8;
inline constexpr std::size_t kMaxYamlKeyBytes = 100;

struct YamlValue {
  enum class Kind : std::uint8_t { kNull, kScalar, kList, kMap };
  Kind kind = Kind::kNull;
  int line = 0;
  std::string text;       ///< Of a scalar.
  std::size_t items = 0;  ///< Of a list or a map.
};

/// Values by their paths, such as "model.hidden_size". What a list holds is only counted.
using YamlDocument = std::map<std::string, YamlValue>;

/// Throws an Error that starts with `name` and the line. An alias may stand only for a scalar, so a
/// small file cannot unfold into a large one.
YamlDocument parse_yaml(std::string_view text, const std::string& name);

}  // namespace optireduce::train
