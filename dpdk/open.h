#pragma once

#include <memory>
#include <span>
#include <vector>

#include "config/dpdk_config.h"
#include "core/link/link.h"
#include "dpdk/port_choice.h"

namespace optireduce::detail::dpdk {

/// One link for each engine thread, on the first port that opens. Throws an Error with the remedy.
std::vector<std::unique_ptr<Link>> open_links_on(std::span<const PortChoice> choices,
                                                 const Settings& settings,
                                                 const DpdkConfig& config);

}  // namespace optireduce::detail::dpdk
