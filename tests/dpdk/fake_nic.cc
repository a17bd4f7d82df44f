#include "tests/dpdk/fake_nic.h"

#include <gtest/gtest.h>
#include <rte_flow.h>
#include <rte_ip.h>
#include <rte_net.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdio>
#include <cstring>
#include <utility>

#include "dpdk/port.h"

namespace optireduce::detail::dpdk {
namespace {

constexpr std::uint16_t kMaxQueues = 16;
constexpr std::uint32_t kPrepared = RTE_PTYPE_L4_NONFRAG;  // As ENA marks a frame.

FakeNic* nic = nullptr;

std::size_t usable_bytes_of(rte_mempool* pool) {
  const std::size_t room = rte_pktmbuf_data_room_size(pool) - RTE_PKTMBUF_HEADROOM;
  return nic->driver.power_of_two_buffers ? std::bit_floor(room) : room / 1024 * 1024;
}

void refill() {
  while (nic->empty.size() < nic->queues * nic->receive_slots * nic->driver.receive_rings) {
    rte_mbuf* const buffer = rte_pktmbuf_alloc(nic->pool);
    ASSERT_NE(buffer, nullptr) << "the pool cannot fill the receive queues";
    nic->empty.push_back(buffer);
  }
}

void finish_checksum(rte_mbuf* frame) {
  EXPECT_NE(nic->config.txmode.offloads & RTE_ETH_TX_OFFLOAD_UDP_CKSUM, 0U);
  EXPECT_EQ(frame->packet_type, kPrepared);
  auto* const ip = rte_pktmbuf_mtod_offset(frame, rte_ipv4_hdr*, frame->l2_len);
  auto* const udp = rte_pktmbuf_mtod_offset(frame, rte_udp_hdr*, frame->l2_len + frame->l3_len);
  EXPECT_EQ(udp->dgram_cksum, nic->driver.wants_checksum_begun ? rte_ipv4_phdr_cksum(ip, 0) : 0);
  udp->dgram_cksum = 0;
  udp->dgram_cksum = rte_ipv4_udptcp_cksum(ip, udp);
}

void carry_frames() {
  for (rte_mbuf* frame : std::exchange(nic->sending, {})) {
    if ((frame->ol_flags & RTE_MBUF_F_TX_L4_MASK) != 0) finish_checksum(frame);
    const Bytes bytes = bytes_of(frame);
    const bool fits =
        bytes.size() <= RTE_ETHER_HDR_LEN + std::min<std::size_t>(nic->mtu, nic->driver.host_mtu);
    if (fits && nic->arrived.size() < nic->receive_slots) {
      nic->arrived.emplace_back(bytes.begin(), bytes.end());
      if (nic->frames_to_damage-- > 0) nic->arrived.back().back() ^= std::byte{1};
    }
    nic->sent.push_back(frame);
  }
}

rte_mbuf* fill_buffers(Bytes bytes) {
  rte_mbuf* const first = nic->empty.front();
  nic->empty.pop_front();
  const std::size_t size = std::min(bytes.size(), usable_bytes_of(nic->pool));
  std::memcpy(rte_pktmbuf_append(first, size), bytes.data(), size);
  if (size < bytes.size()) rte_pktmbuf_chain(first, fill_buffers(bytes.subspan(size)));
  return first;
}

std::uint16_t receive(void* /*queue*/, rte_mbuf** frames, std::uint16_t room) {
  EXPECT_TRUE(room > 0 && room % 8 == 0) << "a vector path cannot fill a burst of " << room;
  carry_frames();
  std::uint16_t count = 0;
  for (; count < std::min<int>(room, 32) && !nic->arrived.empty(); nic->arrived.pop_front()) {
    frames[count] = fill_buffers(nic->arrived.front());
    frames[count++]->ol_flags = nic->checksum_verdict;
  }
  refill();
  return count;
}

std::uint16_t prepare(void* /*queue*/, rte_mbuf** frames, std::uint16_t count) {
  if (nic->driver.refuses_frames) {
    rte_errno = ENOTSUP;
    return 0;
  }
  for (rte_mbuf* frame : std::span(frames, count)) {
    frame->packet_type = kPrepared;
    if (nic->driver.wants_checksum_begun) rte_net_intel_cksum_prepare(frame);
  }
  return count;
}

std::uint16_t send(void* /*queue*/, rte_mbuf** frames, std::uint16_t count) {
  EXPECT_LE(nic->polls_until_link, 0) << "the link is not up yet";
  std::ranges::for_each(std::exchange(nic->sent, {}), rte_pktmbuf_free);
  const std::size_t taken = std::min<std::size_t>(count, nic->send_slots - nic->sending.size());
  for (rte_mbuf* frame : std::span(frames, taken)) {
    EXPECT_TRUE(frame->nb_segs == 1 && RTE_MBUF_DIRECT(frame)) << "a NIC reads only hugepages";
    nic->sending.push_back(frame);
  }
  return taken;
}

}  // namespace

FakeNic::FakeNic(Driver its_driver) : driver(std::move(its_driver)) {
  static std::array<void*, kMaxQueues> nothing{};
  nic = this;
  rte_eth_fp_ops[0].rx_pkt_burst = receive;
  rte_eth_fp_ops[0].tx_pkt_prepare = prepare;
  rte_eth_fp_ops[0].tx_pkt_burst = send;
  rte_eth_fp_ops[0].rxq = rte_eth_fp_ops[0].txq = {nothing.data(), nothing.data()};
}

FakeNic::~FakeNic() {
  EXPECT_FALSE(started);
  nic = nullptr;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): DPDK's own functions.
extern "C" {

int rte_dev_probe(const char*) {
  return std::exchange(nic->probed, true) ? -EEXIST : 0;
}

int rte_dev_remove(rte_device*) {
  return std::exchange(nic->probed, false) ? 0 : -ENOENT;
}

int rte_eth_iterator_init(rte_dev_iterator*, const char*) {
  return 0;
}

std::uint16_t rte_eth_iterator_next(rte_dev_iterator*) {
  return nic->probed ? 0 : RTE_MAX_ETHPORTS;
}

int rte_eth_dev_info_get(std::uint16_t, rte_eth_dev_info* info) {
  *info = {.if_index = nic->driver.if_index, .max_mtu = nic->driver.max_mtu};
  info->max_rx_queues = info->max_tx_queues = kMaxQueues;
  info->rx_offload_capa = RTE_ETH_RX_OFFLOAD_UDP_CKSUM;
  info->tx_offload_capa = RTE_ETH_TX_OFFLOAD_UDP_CKSUM | RTE_ETH_TX_OFFLOAD_MULTI_SEGS;
  info->flow_type_rss_offloads = RTE_ETH_RSS_UDP;
  return 0;
}

int rte_eth_macaddr_get(std::uint16_t, rte_ether_addr* address) {
  return rte_ether_unformat_addr(FakeNic::kMac, address);
}

int rte_eth_dev_configure(std::uint16_t, std::uint16_t queues, std::uint16_t,
                          const rte_eth_conf* config) {
  if (config->rxmode.mtu > nic->driver.max_mtu) return -EINVAL;
  if (nic->driver.power_of_two_queues && !std::has_single_bit(queues)) return -EINVAL;
  if (!nic->driver.ignores_configured_mtu) nic->mtu = config->rxmode.mtu;
  nic->config = *config;
  nic->queues = queues;
  return 0;
}

int rte_eth_dev_set_mtu(std::uint16_t, std::uint16_t mtu) {
  if (nic->started) return -EBUSY;
  if (nic->queues == 0 || mtu > nic->driver.host_mtu) return -EINVAL;
  nic->mtu = mtu;
  return 0;
}

int rte_eth_dev_adjust_nb_rx_tx_desc(std::uint16_t, std::uint16_t* receive, std::uint16_t* send) {
  *receive = std::min(*receive, nic->driver.max_descriptors);
  *send = std::min(*send, nic->driver.max_descriptors);
  return 0;
}

int rte_eth_rx_queue_setup(std::uint16_t, std::uint16_t, std::uint16_t slots, unsigned,
                           const rte_eth_rxconf*, rte_mempool* pool) {
  constexpr std::size_t kMostOverhead = 34;  // ixgbe's.
  if (nic->started) return -EBUSY;
  if (!std::has_single_bit(slots) || slots > nic->driver.max_descriptors) return -EINVAL;
  if (!nic->driver.power_of_two_buffers && usable_bytes_of(pool) < nic->mtu + kMostOverhead) {
    return -EINVAL;
  }
  nic->receive_slots = std::min(slots, nic->driver.true_descriptors);
  nic->pool = pool;
  return 0;
}

int rte_eth_tx_queue_setup(std::uint16_t, std::uint16_t, std::uint16_t slots, unsigned,
                           const rte_eth_txconf*) {
  if (!std::has_single_bit(slots) || slots > nic->driver.max_descriptors) return -EINVAL;
  nic->send_slots = std::min(slots, nic->driver.true_descriptors) - 1;
  return 0;
}

int rte_eth_promiscuous_enable(std::uint16_t) {
  nic->promiscuous = true;
  return 0;
}

int rte_eth_allmulticast_enable(std::uint16_t) {
  nic->all_multicast = true;
  return 0;
}

int rte_eth_dev_start(std::uint16_t) {
  nic->started = true;
  refill();
  return 0;
}

int rte_eth_link_get_nowait(std::uint16_t, rte_eth_link* link) {
  link->link_status = --nic->polls_until_link <= 0 ? RTE_ETH_LINK_UP : RTE_ETH_LINK_DOWN;
  return 0;
}

int rte_eth_dev_stop(std::uint16_t) {
  for (auto* const held : {&nic->empty, &nic->sending, &nic->sent}) {
    std::ranges::for_each(std::exchange(*held, {}), rte_pktmbuf_free);
  }
  EXPECT_TRUE(nic->pool == nullptr || rte_mempool_full(nic->pool)) << "buffers have leaked";
  nic->started = false;
  return 0;
}

int rte_eth_dev_close(std::uint16_t) {
  return nic->started ? -EINVAL : 0;
}

int rte_eth_dev_callback_register(std::uint16_t, rte_eth_event_type event,
                                  rte_eth_dev_cb_fn callback, void*) {
  if (event == RTE_ETH_EVENT_INTR_RESET) nic->on_reset = callback;
  return 0;
}

int rte_eth_dev_callback_unregister(std::uint16_t, rte_eth_event_type, rte_eth_dev_cb_fn, void*) {
  nic->on_reset = nullptr;
  return 0;
}

int rte_eth_dev_get_name_by_port(std::uint16_t, char* name) {
  std::snprintf(name, RTE_ETH_NAME_MAX_LEN, "%s", nic->driver.name.c_str());
  return 0;
}

int rte_flow_isolate(std::uint16_t, int set, rte_flow_error*) {
  nic->isolated = set != 0;
  return nic->queues == 0 ? 0 : -EBUSY;
}

rte_flow* rte_flow_create(std::uint16_t, const rte_flow_attr*, const rte_flow_item* pattern,
                          const rte_flow_action* actions, rte_flow_error*) {
  EXPECT_TRUE(nic->started);
  IpAddress ip;
  if (const auto* item = static_cast<const rte_flow_item_ipv4*>(pattern[1].spec)) {
    std::memcpy(ip.bytes.data(), &item->hdr.dst_addr, sizeof(item->hdr.dst_addr));
  }
  const auto* const udp = static_cast<const rte_flow_item_udp*>(pattern[2].spec);
  nic->rules.emplace_back(ip.to_string(), rte_be_to_cpu_16(udp->hdr.dst_port),
                          static_cast<const rte_flow_action_queue*>(actions->conf)->index);
  return reinterpret_cast<rte_flow*>(nic);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace optireduce::detail::dpdk
