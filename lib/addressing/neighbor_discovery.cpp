#include "addressing/neighbor_discovery.hpp"

#include <array>

#include "addressing/ip.hpp"

namespace uroce::addressing {
namespace {

using namespace wire;

enum class Type : uint8_t { solicitation = 135, advertisement = 136 };

constexpr uint8_t kOnLinkHopLimit = 255;  // proves that no router was crossed
constexpr uint8_t kSolicited = 0x40;
constexpr uint8_t kOverride = 0x20;
constexpr size_t kFixedSize = 24;
constexpr size_t kOptionUnit = 8;

struct NeighborMessage {
    Type type{};
    uint8_t flags = 0;
    Gid target;
    std::optional<Mac> mac;  // the sender's in a solicitation, the target's in an advertisement
};

uint8_t mac_option(Type type) { return type == Type::solicitation ? 1 : 2; }

std::optional<NeighborMessage> parse_message(const Datagram& datagram) {
    const Bytes bytes = datagram.message;
    const Type type{bytes[0]};
    if (datagram.protocol != Protocol::icmpv6 || datagram.hop_limit != kOnLinkHopLimit ||
        (type != Type::solicitation && type != Type::advertisement) || bytes[1] != 0 ||
        bytes.size() < kFixedSize)
        return std::nullopt;

    NeighborMessage message{type, bytes[4], Gid::from_bytes(&bytes[8])};
    if (message.target.is_ipv4()) return std::nullopt;
    for (Bytes options = bytes.subspan(kFixedSize); !options.empty();) {
        const size_t size = options.size() < kOptionUnit ? 0 : options[1] * kOptionUnit;
        if (size == 0 || size > options.size()) return std::nullopt;
        if (options[0] == mac_option(type)) message.mac = load_raw<Mac>(&options[2]);
        options = options.subspan(size);
    }
    return message;
}

void send(const Link& link, const Ethernet& ethernet, const GidEntry& from, const Gid& destination,
          const NeighborMessage& message) {
    std::array<uint8_t, kFixedSize + kOptionUnit> bytes{static_cast<uint8_t>(message.type)};
    bytes[4] = message.flags;
    store_raw(&bytes[8], message.target);
    bytes[kFixedSize] = mac_option(message.type);
    bytes[kFixedSize + 1] = 1;
    store_raw(&bytes[kFixedSize + 2], from.mac);
    send_datagram(link, {.ethernet = ethernet,
                         .source = from.address,
                         .destination = destination,
                         .protocol = Protocol::icmpv6,
                         .hop_limit = kOnLinkHopLimit,
                         .message = bytes});
}

bool receive_solicitation(const Link& link, Neighbors& neighbors, const Datagram& datagram,
                          const NeighborMessage& message, Time now) {
    const VlanId vlan = datagram.ethernet.vlan;
    const GidEntry* own = link.table.find(message.target, vlan);
    if (!own || datagram.source.is_multicast()) return false;

    // A host that checks whether the address is free has none yet to be answered at.
    const bool checks_for_duplicate = is_unspecified(datagram.source);
    if (message.mac && !checks_for_duplicate)
        neighbors.introduce({vlan, datagram.source}, *message.mac, now);
    if (own->kernel_answers) return true;
    if (checks_for_duplicate)
        send_advertisement(link, *own);
    else
        send(link, answer_to(datagram.ethernet, *own), *own, datagram.source,
             {Type::advertisement, kSolicited | kOverride, own->address});
    return true;
}

bool receive_advertisement(const Link& link, Neighbors& neighbors, const Datagram& datagram,
                           const NeighborMessage& message, Time now) {
    const NeighborKey neighbor{datagram.ethernet.vlan, message.target};
    const auto known = neighbors.mac(neighbor);
    // The answer to a unicast solicitation may leave the MAC out.
    const Mac mac = message.mac.value_or(known.value_or(datagram.ethernet.source));
    if (!known || known == mac || (message.flags & kOverride))
        neighbors.confirm(neighbor, mac, now);
    return link.table.find(datagram.destination, neighbor.vlan) != nullptr;
}

}  // namespace

void send_solicitation(const Link& link, const GidEntry& from, const Gid& target,
                       std::optional<Mac> mac) {
    const Gid destination = mac ? target : solicited_node_group(target);
    send(link, {mac.value_or(group_mac(destination)), from.mac, from.vlan}, from, destination,
         {Type::solicitation, 0, target});
}

void send_advertisement(const Link& link, const GidEntry& own) {
    send(link, {group_mac(kAllNodes), own.mac, own.vlan}, own, kAllNodes,
         {Type::advertisement, kOverride, own.address});
}

bool receive_discovery(const Link& link, Neighbors& neighbors, const Datagram& datagram, Time now) {
    const auto message = parse_message(datagram);
    if (!message) return false;
    return message->type == Type::solicitation
               ? receive_solicitation(link, neighbors, datagram, *message, now)
               : receive_advertisement(link, neighbors, datagram, *message, now);
}

}  // namespace uroce::addressing
