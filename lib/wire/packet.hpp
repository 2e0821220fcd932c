// A RoCE frame as values, with its parser and builder.
#pragma once

#include <array>
#include <cstdint>

#include "wire/address.hpp"
#include "wire/bytes.hpp"
#include "wire/numbers.hpp"
#include "wire/opcode.hpp"

namespace uroce::wire {

enum class EtherType : uint16_t {
    ipv4 = 0x0800,
    arp = 0x0806,
    vlan = 0x8100,
    ipv6 = 0x86dd,
    roce_v1 = 0x8915,
};

inline constexpr uint16_t kRoceUdpPort = 4791;
inline constexpr uint8_t kProtocolUdp = 17;
inline constexpr uint8_t kProtocolBth = 0x1b;
inline constexpr uint16_t kIpv4DontFragment = 0x4000;
inline constexpr uint16_t kIpv4FragmentBits = 0x3fff;
inline constexpr size_t kEthernetSize = 14;
inline constexpr size_t kVlanTagSize = 4;
inline constexpr size_t kIpv4Size = 20;
inline constexpr size_t kIpv6Size = 40;
inline constexpr size_t kGrhSize = kIpv6Size;
inline constexpr size_t kUdpSize = 8;
inline constexpr size_t kBthSize = 12;
inline constexpr size_t kIcrcSize = 4;
inline constexpr size_t kMaxFrameSize =
    kEthernetSize + kVlanTagSize + Mtu::kHeaderAllowance + Mtu::kLargest;

// From the end of the Ethernet header to the BTH.
constexpr size_t network_size(NetworkType type) {
    if (type == NetworkType::grh) return kGrhSize;
    return (type == NetworkType::ipv4 ? kIpv4Size : kIpv6Size) + kUdpSize;
}

struct Ethernet {
    Mac destination;
    Mac source;
    VlanId vlan;
    uint8_t priority = 0;

    bool operator==(const Ethernet&) const = default;
};

// Returns the header's size, or 0 if the frame is too short to hold one.
size_t parse_ethernet(Bytes frame, Ethernet& ethernet, EtherType& type);
// Returns the header's size.
size_t build_ethernet(MutableBytes frame, const Ethernet& ethernet, EtherType type);

// Everything in front of the BTH.
struct Envelope {
    Ethernet ethernet;
    NetworkType network = NetworkType::ipv4;
    Gid source;
    Gid destination;
    uint8_t traffic_class = 0;
    uint8_t hop_limit = 64;
    uint32_t flow_label = 0;
    uint16_t ipv4_id = 0;
    uint16_t udp_source_port = 0;

    bool operator==(const Envelope&) const = default;
};

// The BTH and the extension headers. The opcode says which of the latter mean anything.
struct Headers {
    Opcode opcode{};
    bool solicited = false;
    bool migrated = false;
    bool ack_requested = false;
    uint8_t congestion = 0;  // BTH byte 4: FECN, BECN and six reserved bits
    uint16_t pkey = kDefaultPkey;
    Qpn destination_qp{};
    Psn psn;

    uint32_t srq_number = 0;   // XRCETH
    uint32_t qkey = 0;         // DETH
    Qpn source_qp{};           // DETH
    uint32_t feth = 0;         // a FLUSH's placement type and selectivity level
    uint32_t rkey = 0;         // RETH, AtomicETH, IETH
    uint32_t length = 0;       // RETH
    uint64_t address = 0;      // RETH, AtomicETH
    uint64_t swap_or_add = 0;  // AtomicETH
    uint64_t compare = 0;      // AtomicETH
    uint64_t original = 0;     // AtomicAckETH
    uint32_t immediate = 0;    // ImmDt, left in network order as verbs has it
    uint32_t msn = 0;          // AETH
    Syndrome syndrome{};       // AETH

    bool operator==(const Headers&) const = default;
};

// The spans point into the parsed frame.
struct Packet {
    Envelope envelope;
    Headers headers;
    Bytes payload;
    Bytes datagram;  // from the IP header or GRH through the ICRC
};

// Without any padding to Ethernet's least size.
inline size_t frame_size(const Packet& packet) {
    const bool tagged = packet.envelope.ethernet.vlan.tagged();
    return kEthernetSize + (tagged ? kVlanTagSize : 0) + packet.datagram.size();
}

enum class Parsed : uint8_t { roce, other_protocol, malformed };

// Checks everything but the ICRC. An opcode that the table lacks parses, as a BTH and a payload.
Parsed parse(Bytes frame, Packet& packet);

// A frame that still lacks its payload and ICRC.
struct OutgoingFrame {
    MutableBytes frame;
    MutableBytes datagram;
    MutableBytes payload;
    NetworkType network{};

    // Computes the ICRC, once the payload is in place.
    void append_icrc(bool for_soft_roce = false) const;
};

// An envelope in wire form, so that a frame costs a copy and its length fields.
class HeaderTemplate {
public:
    HeaderTemplate() = default;
    explicit HeaderTemplate(const Envelope& envelope);

    // The buffer must hold kMaxFrameSize bytes.
    void build(OutgoingFrame& outgoing, MutableBytes buffer, const Headers& headers,
               size_t payload_size) const;
    OutgoingFrame build(MutableBytes buffer, const Headers& headers, size_t payload_size) const {
        OutgoingFrame outgoing;
        build(outgoing, buffer, headers, payload_size);
        return outgoing;
    }

private:
    std::array<uint8_t, kEthernetSize + kVlanTagSize + kIpv6Size + kUdpSize> bytes_{};
    uint8_t ethernet_size_ = 0;
    NetworkType network_{};
    uint32_t ipv4_sum_ = 0;
};

}  // namespace uroce::wire
