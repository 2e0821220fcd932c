#include "addressing/datagram.hpp"

#include <array>

namespace uroce::addressing {
namespace {

using namespace wire;

constexpr uint8_t kHopByHop = 0;
constexpr std::array<uint8_t, 4> kIpv4RouterAlert{0x94, 4, 0, 0};
constexpr std::array<uint8_t, 8> kIpv6RouterAlert{58, 0, 5, 2, 0, 0, 1, 0};

uint16_t message_checksum(const Datagram& datagram, Bytes message) {
    uint32_t sum = 0;
    if (datagram.protocol == Protocol::icmpv6) {
        sum = message.size() + static_cast<uint8_t>(datagram.protocol);
        sum = checksum_add(datagram.destination.bytes, checksum_add(datagram.source.bytes, sum));
    }
    return checksum_fold(checksum_add(message, sum));
}

bool parse_ipv4(Bytes bytes, Datagram& datagram) {
    if (bytes.size() < kIpv4Size || bytes[0] >> 4 != 4) return false;
    const size_t header_size = (bytes[0] & 0xf) * 4;
    const size_t size = load16(&bytes[2]);
    if (header_size < kIpv4Size || size < header_size || size > bytes.size() ||
        (load16(&bytes[6]) & wire::kIpv4FragmentBits) ||
        checksum_fold(checksum_add(bytes.first(header_size))) != 0)
        return false;

    datagram.traffic_class = bytes[1];
    datagram.hop_limit = bytes[8];
    datagram.protocol = Protocol{bytes[9]};
    datagram.source = Gid::from_ipv4(&bytes[12]);
    datagram.destination = Gid::from_ipv4(&bytes[16]);
    datagram.message = bytes.first(size).subspan(header_size);
    return datagram.protocol == Protocol::icmp || datagram.protocol == Protocol::igmp;
}

bool parse_ipv6(Bytes bytes, Datagram& datagram) {
    if (bytes.size() < kIpv6Size || bytes[0] >> 4 != 6) return false;
    const size_t size = load16(&bytes[4]);
    if (size > bytes.size() - kIpv6Size) return false;

    Bytes rest = bytes.subspan(kIpv6Size, size);
    uint8_t next_header = bytes[6];
    if (next_header == kHopByHop) {
        if (rest.size() < 2 || rest.size() < (rest[1] + 1U) * 8) return false;
        next_header = rest[0];
        rest = rest.subspan((rest[1] + 1U) * 8);
    }
    datagram.traffic_class = load32(bytes.data()) >> 20;
    datagram.hop_limit = bytes[7];
    datagram.protocol = Protocol{next_header};
    datagram.source = Gid::from_bytes(&bytes[8]);
    datagram.destination = Gid::from_bytes(&bytes[24]);
    datagram.message = rest;
    return datagram.protocol == Protocol::icmpv6 && !datagram.source.is_ipv4() &&
           !datagram.destination.is_ipv4();
}

std::vector<uint8_t> ipv4_header(const Datagram& datagram) {
    std::vector<uint8_t> ip(kIpv4Size + (datagram.router_alert ? kIpv4RouterAlert.size() : 0));
    ip[0] = 0x40 | ip.size() / 4;
    ip[1] = datagram.traffic_class;
    store16(&ip[2], ip.size() + datagram.message.size());
    store16(&ip[6], wire::kIpv4DontFragment);
    ip[8] = datagram.hop_limit;
    ip[9] = static_cast<uint8_t>(datagram.protocol);
    std::memcpy(&ip[12], datagram.source.ipv4(), 4);
    std::memcpy(&ip[16], datagram.destination.ipv4(), 4);
    if (datagram.router_alert) store_raw(&ip[kIpv4Size], kIpv4RouterAlert);
    store16(&ip[10], checksum_fold(checksum_add(ip)));
    return ip;
}

std::vector<uint8_t> ipv6_header(const Datagram& datagram) {
    std::vector<uint8_t> ip(kIpv6Size + (datagram.router_alert ? kIpv6RouterAlert.size() : 0));
    store32(ip.data(), 6U << 28 | datagram.traffic_class << 20);
    store16(&ip[4], ip.size() - kIpv6Size + datagram.message.size());
    ip[6] = datagram.router_alert ? kHopByHop : static_cast<uint8_t>(datagram.protocol);
    ip[7] = datagram.hop_limit;
    store_raw(&ip[8], datagram.source);
    store_raw(&ip[24], datagram.destination);
    if (datagram.router_alert) store_raw(&ip[kIpv6Size], kIpv6RouterAlert);
    return ip;
}

}  // namespace

std::optional<Datagram> parse_datagram(const Ethernet& ethernet, EtherType type, Bytes bytes) {
    Datagram datagram{ethernet};
    const bool parsed = (type == EtherType::ipv4 && parse_ipv4(bytes, datagram)) ||
                        (type == EtherType::ipv6 && parse_ipv6(bytes, datagram));
    if (!parsed || datagram.message.size() < kShortestMessage ||
        message_checksum(datagram, datagram.message) != 0)
        return std::nullopt;
    return datagram;
}

void send_datagram(const Link& link, const Datagram& datagram) {
    const bool ipv6 = datagram.protocol == Protocol::icmpv6;
    std::vector<uint8_t> bytes = ipv6 ? ipv6_header(datagram) : ipv4_header(datagram);
    bytes.insert(bytes.end(), datagram.message.begin(), datagram.message.end());
    const MutableBytes message = MutableBytes(bytes).last(datagram.message.size());
    store16(&message[2], 0);
    store16(&message[2], message_checksum(datagram, message));
    link.send(datagram.ethernet, ipv6 ? EtherType::ipv6 : EtherType::ipv4, bytes);
}

}  // namespace uroce::addressing
