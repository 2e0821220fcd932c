// ICMP, ICMPv6 and IGMP messages, with the IP header around them.
#pragma once

#include <optional>

#include "addressing/link.hpp"

namespace uroce::addressing {

enum class Protocol : uint8_t { icmp = 1, igmp = 2, icmpv6 = 58 };

// Every message starts with a type, a code and a checksum, and has at least this size.
inline constexpr size_t kShortestMessage = 8;

struct Datagram {
    wire::Ethernet ethernet;
    wire::Gid source;
    wire::Gid destination;
    Protocol protocol{};
    uint8_t hop_limit = 0;
    uint8_t traffic_class = 0;
    bool router_alert = false;  // only when sending
    wire::Bytes message;
};

// Nothing for another protocol, a fragment, or a wrong length or checksum.
std::optional<Datagram> parse_datagram(const wire::Ethernet& ethernet, wire::EtherType type,
                                       wire::Bytes bytes);
// Fills in the message's checksum.
void send_datagram(const Link& link, const Datagram& datagram);

}  // namespace uroce::addressing
