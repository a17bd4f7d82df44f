#pragma once

#include <cstddef>
#include <string>

namespace optireduce::detail::dpdk {

/// Starts DPDK's environment unless the process already has, for good. Its own threads keep off
/// `core`. `physical_addresses` is for a NIC with no IOMMU. Throws an Error with the remedy.
void start_eal(int core, int threads, bool physical_addresses);

/// For an error message: that `mib` of hugepages are needed, how much is free, and the remedy.
std::string hugepage_shortage(std::size_t mib);

/// Gives the calling thread its own cache of buffers until it exits. Cheap after the first call.
void register_thread();

/// A name that no other DPDK object in the process has.
std::string unique_name(const std::string& prefix);

/// While one lives, what DPDK logs is kept for an error message. Otherwise it is a warning.
class DriverMessages {
 public:
  DriverMessages();
  DriverMessages(const DriverMessages&) = delete;
  DriverMessages& operator=(const DriverMessages&) = delete;
  ~DriverMessages();
};

/// What an errno value of either sign means, and what DPDK has logged since the last call.
std::string explain(int error);

}  // namespace optireduce::detail::dpdk
