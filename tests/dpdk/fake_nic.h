#pragma once

#include <rte_ethdev.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <string>
#include <tuple>
#include <vector>

#include "tests/core/link/link_testing.h"

namespace optireduce::detail::dpdk {

/// What sets a driver apart, by the source of DPDK 22.11.
struct Driver {
  std::string name;
  std::uint16_t max_mtu = 9702;
  std::uint16_t max_descriptors = 4096;
  std::uint16_t true_descriptors = UINT16_MAX;  ///< It uses no more, whatever it accepted.
  std::uint16_t host_mtu = UINT16_MAX;          ///< It carries no more, whatever it reports.
  std::size_t receive_rings = 1;                ///< Each holds a buffer for every descriptor.
  bool power_of_two_queues = false;
  bool power_of_two_buffers = false;  ///< It chains them, where others refuse a small one.
  bool ignores_configured_mtu = false;
  bool wants_checksum_begun = true;  ///< With the sum of the pseudo-header.
  bool refuses_frames = false;
  unsigned if_index = 0;
};

/// A NIC whose cable leads back to itself, and which fails the test if its driver's rules are
/// broken. A program that links this gets it in place of DPDK's Ethernet devices, while one lives.
struct FakeNic {
  static constexpr const char* kMac = "02:00:00:00:00:01";

  explicit FakeNic(Driver its_driver);
  FakeNic(const FakeNic&) = delete;
  FakeNic& operator=(const FakeNic&) = delete;
  ~FakeNic();

  Driver driver;
  int polls_until_link = 3;
  int frames_to_damage = 0;
  std::uint64_t checksum_verdict = RTE_MBUF_F_RX_L4_CKSUM_UNKNOWN;  ///< On all that arrives.
  bool probed = false;
  bool started = false;
  bool isolated = false;
  bool promiscuous = false;
  bool all_multicast = false;
  rte_eth_conf config{};
  std::size_t mtu = RTE_ETHER_MTU;
  std::size_t queues = 0;
  std::size_t receive_slots = 0;
  std::size_t send_slots = 0;
  rte_mempool* pool = nullptr;
  rte_eth_dev_cb_fn on_reset = nullptr;
  std::vector<std::tuple<std::string, int, int>> rules;  ///< Address, UDP port and queue.

  std::deque<rte_mbuf*> sending;  ///< Read only at the next poll, as DMA would be.
  std::deque<rte_mbuf*> sent;     ///< Freed only at the next send.
  std::deque<rte_mbuf*> empty;
  std::deque<Datagram> arrived;
};

}  // namespace optireduce::detail::dpdk
