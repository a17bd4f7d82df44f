#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <string>
#include <vector>

#include "core/link/link.h"
#include "tests/core/link/on_switch.h"
#include "tests/core/link/process.h"
#include "tests/core/link/scratch_folder.h"

namespace optireduce::detail::dpdk {

/// Hosts on one switch, with hugepages and a dpdk.cfg that lists them. DPDK starts once in
/// a process, so each use of it needs a Process.
class OnNetwork : public OnSwitch {
 protected:
  void SetUp() override;

  void connect(int hosts, int mtu = 1500);

  /// Ranks share the first cores, so that the tests fit any host.
  Settings dpdk(int threads = 1) const;
  static Settings udp() { return {.interface = "eth0", .transport = Transport::kUdp}; }

  /// One end of a memif between hosts 0 and 1.
  Settings memif(int host) const;

  std::vector<std::unique_ptr<Link>> open_on(int host, const Settings& settings) const;

  ScratchFolder folder_;
  std::string config_path_;
};

}  // namespace optireduce::detail::dpdk
