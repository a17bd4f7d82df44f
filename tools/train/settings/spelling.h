#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

namespace optireduce::train {

/// The known key that `typed` most likely stands for: misspelt, shortened, lengthened, or in the
/// wrong section. Nothing if none is close.
std::optional<std::string> likeliest_key(const std::string& typed,
                                         const std::set<std::string>& known);

/// "a, b and c".
std::string listed(const std::vector<std::string>& words, const std::string& conjunction = "and");

}  // namespace optireduce::train
