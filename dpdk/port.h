#pragma once

#include <rte_mbuf.h>
#include <rte_ring.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "dpdk/device.h"
#include "dpdk/frame.h"

namespace optireduce::detail::dpdk {

/// Shares a started device among links, each of which has a UDP port. Few NICs can steer by port,
/// so whichever link polls a queue hands each frame to its owner. Locks are taken once a burst,
/// and contended only when the device has fewer queues than there are links.
class Port {
 public:
  static constexpr std::size_t kBurst = 64;  ///< Vector drivers need a multiple of 8.

  /// How many frames a link's inbox can hold. A lone link empties its own at once.
  static std::size_t inbox_slots(std::size_t links) { return links > 1 ? 1024 : kBurst; }

  Port(std::unique_ptr<Device> device, const IpAddress& ip,
       std::span<const std::uint16_t> udp_ports);

  Device& device() const { return *device_; }
  Station station(std::size_t link) const { return {mac_, ip_, inboxes_[link].udp_port}; }

  /// How many frames for one link can wait unread.
  std::size_t receive_slots() const;

  /// Tells the network which MAC has our address, in case it remembers another.
  void announce();

  /// For an address that the kernel has on another NIC, whose TCP our answers would divert.
  void ignore_arp() { answers_arp_ = false; }

  /// Offers the device up to a burst, and returns how many it took. The caller still owns the rest.
  /// Throws if the driver will never send them.
  std::size_t transmit(std::size_t link, std::span<rte_mbuf*> frames);

  /// Gives the caller unverified frames for its UDP port, and returns how many.
  std::size_t receive(std::size_t link, std::span<rte_mbuf*, kBurst> frames);

 private:
  struct alignas(64) Queue {
    std::mutex receiving;
    std::mutex sending;
  };

  struct alignas(64) Inbox {
    std::uint16_t udp_port;
    std::unique_ptr<rte_ring, void (*)(rte_ring*)> ring;
    std::size_t polls = 0;
  };

  void poll(std::uint16_t queue);
  void handle_stranger(std::uint16_t queue, rte_mbuf* frame);
  void send_or_drop(std::uint16_t queue, rte_mbuf* frame);

  std::unique_ptr<Device> device_;
  MacAddress mac_;
  IpAddress ip_;
  bool answers_arp_ = true;
  std::deque<Queue> queues_;
  std::vector<Inbox> inboxes_;
};

/// A frame's first segment.
inline std::span<std::byte> bytes_of(const rte_mbuf* frame) {
  return {rte_pktmbuf_mtod(frame, std::byte*), frame->data_len};
}

}  // namespace optireduce::detail::dpdk
