#include "dpdk/frame.h"

#include <rte_arp.h>
#include <rte_ether.h>
#include <rte_ip.h>
#include <rte_udp.h>

#include <algorithm>
#include <bit>
#include <cstring>

namespace optireduce::detail::dpdk {
namespace {

struct UdpFrame {
  rte_ether_hdr ethernet;
  rte_ipv4_hdr ip;
  rte_udp_hdr udp;
};
static_assert(sizeof(UdpFrame) == kFrameHeaderBytes);

struct ArpFrame {
  rte_ether_hdr ethernet;
  rte_arp_hdr arp;
};
static_assert(sizeof(ArpFrame) == kArpFrameBytes);

constexpr std::size_t kUdpOffset = offsetof(UdpFrame, udp);
constexpr std::uint8_t kTimeToLive = 64;

template <typename Headers>
std::optional<Headers> headers_of(Bytes frame, std::uint16_t ether_type) {
  Headers headers;
  if (frame.size() < sizeof(headers)) return std::nullopt;
  std::memcpy(&headers, frame.data(), sizeof(headers));
  if (rte_be_to_cpu_16(headers.ethernet.ether_type) != ether_type) return std::nullopt;
  return headers;
}

// No peer sends IP options, so a frame that has them is not ours.
std::optional<UdpFrame> udp_headers_of(Bytes frame) {
  const auto headers = headers_of<UdpFrame>(frame, RTE_ETHER_TYPE_IPV4);
  const bool udp = headers && headers->ip.version_ihl == RTE_IPV4_VHL_DEF &&
                   headers->ip.next_proto_id == IPPROTO_UDP;
  return udp ? headers : std::nullopt;
}

rte_be32_t on_wire(const IpAddress& ip) {
  rte_be32_t word = 0;
  std::memcpy(&word, ip.bytes.data(), sizeof(word));
  return word;
}

rte_ether_addr on_wire(const MacAddress& mac) {
  return std::bit_cast<rte_ether_addr>(mac.bytes);
}

rte_be16_t checksum_of(const UdpFrame& headers, const Outgoing& datagram) {
  // RFC 1071: pieces can be summed apart, and one that starts at an odd offset has its sum swapped.
  const std::uint16_t payload = rte_raw_cksum(datagram.payload.data(), datagram.payload.size());
  const std::array<std::uint16_t, 4> sums{
      rte_ipv4_phdr_cksum(&headers.ip, 0), rte_raw_cksum(&headers.udp, sizeof(headers.udp)),
      rte_raw_cksum(datagram.header.data(), datagram.header.size()),
      datagram.header.size() % 2 == 0 ? payload : std::rotl(payload, 8)};
  const std::uint16_t sum = rte_raw_cksum(sums.data(), sizeof(sums));
  return sum == 0xffff ? sum : ~sum;  // Zero would mean none.
}

bool checksum_holds(const UdpFrame& headers, Bytes frame, UdpChecksum checksum) {
  const rte_be16_t field = headers.udp.dgram_cksum;
  if (checksum == UdpChecksum::kTrust || field == 0) return true;  // RFC 768: zero means none.
  // An unfinished checksum covers only the pseudo-header.
  if (checksum == UdpChecksum::kVerifyIfFinished && field == rte_ipv4_phdr_cksum(&headers.ip, 0)) {
    return true;
  }
  // Intact data and its checksum sum to zero, which DPDK reports as all ones.
  return rte_ipv4_udptcp_cksum(&headers.ip, &frame[kUdpOffset]) == 0xffff;
}

}  // namespace

FrameWriter::FrameWriter(const Station& from, const Station& to, Summer summer) : summer_(summer) {
  UdpFrame headers{};
  headers.ethernet = {on_wire(to.mac), on_wire(from.mac), rte_cpu_to_be_16(RTE_ETHER_TYPE_IPV4)};
  headers.ip.version_ihl = RTE_IPV4_VHL_DEF;
  headers.ip.fragment_offset = rte_cpu_to_be_16(RTE_IPV4_HDR_DF_FLAG);
  headers.ip.time_to_live = kTimeToLive;
  headers.ip.next_proto_id = IPPROTO_UDP;
  headers.ip.src_addr = on_wire(from.ip);
  headers.ip.dst_addr = on_wire(to.ip);
  headers.udp.src_port = rte_cpu_to_be_16(from.port);
  headers.udp.dst_port = rte_cpu_to_be_16(to.port);
  std::memcpy(headers_.data(), &headers, sizeof(headers));
}

void FrameWriter::resize(std::size_t datagram_bytes) {
  auto headers = std::bit_cast<UdpFrame>(headers_);
  const std::size_t udp_bytes = sizeof(rte_udp_hdr) + datagram_bytes;
  headers.udp.dgram_len = rte_cpu_to_be_16(udp_bytes);
  headers.ip.total_length = rte_cpu_to_be_16(sizeof(rte_ipv4_hdr) + udp_bytes);
  headers.ip.hdr_checksum = 0;
  headers.ip.hdr_checksum = rte_ipv4_cksum(&headers.ip);
  std::memcpy(headers_.data(), &headers, sizeof(headers));
  datagram_bytes_ = datagram_bytes;
}

void FrameWriter::write_headers(const Outgoing& datagram, std::byte* frame) {
  if (datagram.size() != datagram_bytes_) resize(datagram.size());
  std::ranges::copy(datagram.header, std::ranges::copy(headers_, frame).out);
  if (summer_ != Summer::kSoftware) return;
  const rte_be16_t checksum = checksum_of(std::bit_cast<UdpFrame>(headers_), datagram);
  std::memcpy(frame + kUdpOffset + offsetof(rte_udp_hdr, dgram_cksum), &checksum, sizeof(checksum));
}

std::optional<std::uint16_t> udp_port_of(Bytes frame) {
  const auto headers = udp_headers_of(frame);
  if (!headers) return std::nullopt;
  return rte_be_to_cpu_16(headers->udp.dst_port);
}

std::optional<Bytes> read_datagram(Bytes frame, const IpAddress& ip, UdpChecksum checksum) {
  const auto headers = udp_headers_of(frame);
  if (!headers || headers->ip.dst_addr != on_wire(ip)) return std::nullopt;

  const std::size_t udp_bytes = rte_be_to_cpu_16(headers->udp.dgram_len);
  const bool fragment = (rte_be_to_cpu_16(headers->ip.fragment_offset) &
                         (RTE_IPV4_HDR_MF_FLAG | RTE_IPV4_HDR_OFFSET_MASK)) != 0;
  const bool whole = !fragment && udp_bytes >= sizeof(rte_udp_hdr) &&
                     kUdpOffset + udp_bytes <= frame.size() &&  // Short frames are padded.
                     rte_be_to_cpu_16(headers->ip.total_length) == sizeof(rte_ipv4_hdr) + udp_bytes;
  if (!whole || rte_ipv4_cksum(&headers->ip) != 0 || !checksum_holds(*headers, frame, checksum)) {
    return std::nullopt;
  }
  return frame.subspan(kFrameHeaderBytes, udp_bytes - sizeof(rte_udp_hdr));
}

bool answer_arp(std::span<std::byte> frame, const Station& self) {
  auto headers = headers_of<ArpFrame>(frame, RTE_ETHER_TYPE_ARP);
  if (!headers) return false;
  rte_arp_hdr& arp = headers->arp;
  if (rte_be_to_cpu_16(arp.arp_hardware) != RTE_ARP_HRD_ETHER ||
      rte_be_to_cpu_16(arp.arp_protocol) != RTE_ETHER_TYPE_IPV4 ||
      arp.arp_hlen != RTE_ETHER_ADDR_LEN || arp.arp_plen != sizeof(rte_be32_t) ||
      rte_be_to_cpu_16(arp.arp_opcode) != RTE_ARP_OP_REQUEST ||
      arp.arp_data.arp_tip != on_wire(self.ip)) {
    return false;
  }
  headers->ethernet.dst_addr = arp.arp_data.arp_sha;
  headers->ethernet.src_addr = on_wire(self.mac);
  arp.arp_opcode = rte_cpu_to_be_16(RTE_ARP_OP_REPLY);
  arp.arp_data = {.arp_sha = on_wire(self.mac),
                  .arp_sip = on_wire(self.ip),
                  .arp_tha = arp.arp_data.arp_sha,
                  .arp_tip = arp.arp_data.arp_sip};
  std::memcpy(frame.data(), &*headers, sizeof(ArpFrame));
  return true;
}

void write_arp_announcement(std::span<std::byte, kArpFrameBytes> frame, const Station& self) {
  constexpr rte_ether_addr kEveryone{{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}};
  ArpFrame headers{};
  headers.ethernet = {kEveryone, on_wire(self.mac), rte_cpu_to_be_16(RTE_ETHER_TYPE_ARP)};
  headers.arp.arp_hardware = rte_cpu_to_be_16(RTE_ARP_HRD_ETHER);
  headers.arp.arp_protocol = rte_cpu_to_be_16(RTE_ETHER_TYPE_IPV4);
  headers.arp.arp_hlen = RTE_ETHER_ADDR_LEN;
  headers.arp.arp_plen = sizeof(rte_be32_t);
  headers.arp.arp_opcode = rte_cpu_to_be_16(RTE_ARP_OP_REQUEST);
  headers.arp.arp_data = {
      .arp_sha = on_wire(self.mac), .arp_sip = on_wire(self.ip), .arp_tip = on_wire(self.ip)};
  std::memcpy(frame.data(), &headers, sizeof(headers));
}

}  // namespace optireduce::detail::dpdk
