// ARP, neighbour discovery, ping and group queries, with checksums right so that they get deep.
#include <algorithm>
#include <array>

#include "addressing/stack.hpp"
#include "input.hpp"

using namespace uroce;
using namespace uroce::test;

namespace {

using Octets = std::vector<uint8_t>;
using wire::EtherType;
using wire::Gid;

constexpr wire::Mac kOurMac{{2, 0, 0, 0, 0, 1}};
constexpr wire::Mac kPeerMac{{2, 0, 0, 0, 0, 9}};

// The device's own address comes first.
Gid pick_address(Input& input, bool ipv4) {
    return *Gid::parse(ipv4 ? input.pick({"192.0.2.1", "192.0.2.9", "192.0.2.254", "224.0.0.1",
                                          "239.1.1.1", "0.0.0.0"})
                            : input.pick({"2001:db8::1", "2001:db8::9", "fe80::9", "ff02::1",
                                          "ff02::1:ff00:1", "::"}));
}

void append(Octets& to, wire::Bytes bytes) { to.insert(to.end(), bytes.begin(), bytes.end()); }

void append(Octets& to, const Gid& address) {
    append(to, address.is_ipv4() ? wire::Bytes(address.ipv4(), 4) : wire::Bytes(address.bytes));
}

Octets make_arp(Input& input) {
    Octets arp{0, 1, 8, 0, 6, 4, 0, static_cast<uint8_t>(input.below(4))};
    for (const wire::Mac& mac : {kPeerMac, kOurMac}) {
        append(arp, mac.bytes);
        append(arp, pick_address(input, true));
    }
    return arp;
}

Octets make_datagram(Input& input, bool ipv4) {
    constexpr uint8_t kIcmpv6 = 58;
    Octets addresses;
    append(addresses, pick_address(input, ipv4));
    append(addresses, pick_address(input, ipv4));
    Octets message{
        input.any<uint8_t>(), input.mostly<uint8_t>(0), 0, 0, input.any<uint8_t>(), 0, 0, 0};
    if (input.flag()) append(message, pick_address(input, ipv4));
    append(message, input.bytes(40));
    const uint32_t pseudo = ipv4 ? 0 : wire::checksum_add(addresses, message.size() + kIcmpv6);
    wire::store16(&message[2], wire::checksum_fold(wire::checksum_add(message, pseudo)));

    Octets datagram = ipv4 ? Octets{0x45, 0, 0, 0, 0, 0, 0, 0, 1, input.pick<uint8_t>({1, 2}), 0, 0}
                           : Octets{0x60, 0, 0, 0, 0, 0, kIcmpv6, input.mostly<uint8_t>(255)};
    append(datagram, addresses);
    if (!ipv4 && input.flag()) {
        datagram[6] = 0;  // a hop-by-hop header follows
        append(datagram, Octets{kIcmpv6, 0, 5, 2, 0, 0, 1, 0});
    }
    const size_t size = datagram.size() + message.size();
    wire::store16(&datagram[ipv4 ? 2 : 4], input.mostly<uint16_t>(ipv4 ? size : size - 40));
    if (ipv4) wire::store16(&datagram[10], wire::checksum_fold(wire::checksum_add(datagram)));
    append(datagram, message);
    return datagram;
}

Octets make_frame(Input& input) {
    const EtherType type = input.pick({EtherType::arp, EtherType::ipv4, EtherType::ipv6});
    const wire::Ethernet ethernet{
        input.pick({kOurMac, wire::kBroadcastMac, {{0x33, 0x33, 0, 0, 0, 1}}}), kPeerMac,
        wire::VlanId(input.pick({0, 100}))};
    Octets frame(wire::kEthernetSize + wire::kVlanTagSize);
    frame.resize(wire::build_ethernet(frame, ethernet, type));
    append(frame, type == EtherType::arp ? make_arp(input)
                                         : make_datagram(input, type == EtherType::ipv4));
    for (unsigned changes = input.pick({0, 0, 1, 3}); changes > 0; --changes)
        frame[input.below(frame.size())] = input.any<uint8_t>();
    // A copy of the exact size, so that reading past its end is caught.
    return {frame.begin(), frame.end() - (input.below(8) == 7 ? input.below(frame.size()) : 0)};
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    Input input(data, size);
    const Gid ipv4 = *Gid::parse("192.0.2.1");
    addressing::Stack stack({.mac = kOurMac,
                             .addresses = {{ipv4, 24},
                                           {*Gid::parse("2001:db8::1"), 64},
                                           {ipv4, 24, wire::VlanId(100)}}},
                            [](wire::Bytes frame) {
                                require(frame.size() >= 60 && frame.size() <= wire::kMaxFrameSize,
                                        "what is sent has a frame's size");
                            });
    Time now;
    stack.join(*Gid::parse("239.1.1.1"), now);
    stack.join(*Gid::parse("ff0e::1"), now);

    std::array<addressing::Path, 2> paths;
    while (input) {
        const unsigned action = input.below(8);
        if (action == 0) {
            const bool is_ipv4 = input.flag();
            addressing::Path& path = paths[is_ipv4];
            path =
                stack.resolve({.gid_index = is_ipv4 ? 1U : 2U,
                               .destination = *Gid::parse(is_ipv4 ? "192.0.2.9" : "2001:db8::9")},
                              now);
            stack.when_resolved(path, [](bool) {});
        } else if (action == 1) {
            stack.tick(now += std::chrono::milliseconds(input.any<uint16_t>()));
        } else {
            stack.receive(make_frame(input), now);
        }
    }
    return 0;
}
