// Explicit congestion notification: the low two bits of the traffic class.
#pragma once

#include "wire/packet.hpp"

namespace uroce::wire {

enum class Ecn : uint8_t { not_capable, capable_1, capable_0, congested };

constexpr Ecn ecn_of(uint8_t traffic_class) { return Ecn(traffic_class & 3); }
constexpr uint8_t with_ecn(uint8_t traffic_class, Ecn ecn) {
    return (traffic_class & ~3) | static_cast<uint8_t>(ecn);
}

// Marks an IP frame as a switch does, which leaves its ICRC valid. False, and no change, if the
// frame is not IP or its sender is not ECN-capable.
inline bool mark_congestion(MutableBytes frame) {
    Ethernet ethernet;
    EtherType type{};
    const size_t ethernet_size = parse_ethernet(frame, ethernet, type);
    const MutableBytes ip = frame.subspan(ethernet_size);
    if (ethernet_size == 0 || ip.size() < kIpv4Size) return false;

    if (type == EtherType::ipv6 && ecn_of(ip[1] >> 4) != Ecn::not_capable) {
        ip[1] |= static_cast<uint8_t>(Ecn::congested) << 4;
        return true;
    }
    if (type != EtherType::ipv4 || ecn_of(ip[1]) == Ecn::not_capable) return false;
    // Adjusts the checksum rather than computing it, so that a wrong one stays wrong.
    const uint8_t marked = with_ecn(ip[1], Ecn::congested);
    const uint16_t sum = ~load16(&ip[10]);
    store16(&ip[10], checksum_fold(sum + marked - ip[1]));
    ip[1] = marked;
    return true;
}

}  // namespace uroce::wire
