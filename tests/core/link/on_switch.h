#pragma once

#include <gtest/gtest.h>

#include <deque>
#include <optional>
#include <sstream>
#include <string>

#include "config/ip_address.h"
#include "tests/core/link/net_namespace.h"

namespace optireduce::detail {

/// Hosts on one switch, with no route out. Host n has eth0, at 192.0.2.(n+1), on the switch's
/// portn.
class OnSwitch : public testing::Test {
 protected:
  static std::string ip_of(int host) { return "192.0.2." + std::to_string(host + 1); }
  static std::string mac_of(int host) {
    return MacAddress{{2, 0, 0, 0, 0, static_cast<std::uint8_t>(host + 1)}}.to_string();
  }

  void SetUp() override {
    if (!NetNamespace::available()) GTEST_SKIP() << NetNamespace::kNeeds;
  }

  /// The veths keep their default offloads.
  void plug_in(int hosts, int mtu = 1500) {
    switch_.emplace().run("ip link add br0 up type bridge");
    for (int host = 0; host < hosts; ++host) {
      const NetNamespace& space = hosts_.emplace_back();
      std::ostringstream link;
      link << "ip link add port" << host << " mtu " << mtu << " master br0 up type veth"
           << " peer eth0 mtu " << mtu << " address " << mac_of(host) << " netns " << space.path();
      switch_->run(link.str());
      space.run("ip address add " + ip_of(host) + "/24 dev eth0 && ip link set eth0 up");
    }
    // The bridge learns of a carrier asynchronously, and drops frames until it has.
    switch_->run(
        "for _ in $(seq 1000); do bridge link | grep -qv forwarding || exit 0; sleep 0.01; "
        "done; exit 1");
  }

  std::optional<NetNamespace> switch_;
  std::deque<NetNamespace> hosts_;
};

}  // namespace optireduce::detail
