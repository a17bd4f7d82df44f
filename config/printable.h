#pragma once

#include <string>
#include <string_view>

namespace optireduce::detail {

/// Text from a file or a peer, made fit for one line of a terminal or a log. Control characters and
/// whatever is not UTF-8 become \xNN, and it is cut short after 8 KiB.
std::string printable(std::string_view text);

}  // namespace optireduce::detail
