#pragma once

#include <memory>
#include <vector>

#include "config/dpdk_config.h"
#include "core/link/link.h"

namespace optireduce::detail {

/// Ends the remedy of an error that only DPDK can have.
inline constexpr const char* kOrUseUdp = ", or set OPTIREDUCE_TRANSPORT=udp";

/// What the DPDK module exports, as the symbol `optireduce_dpdk_module`. It is a separate library
/// so that a job on kernel UDP needs no DPDK installed.
struct DpdkModule {
  /// The project's version. C++ types cross this boundary, so both sides must come from one build.
  const char* version;

  /// One link for each engine thread.
  std::vector<std::unique_ptr<Link>> (*open_links)(const Settings&, const DpdkConfig&);
};

/// Loads the module from beside this library, for good. Throws an Error with the remedy.
const DpdkModule& load_dpdk_module();

}  // namespace optireduce::detail
