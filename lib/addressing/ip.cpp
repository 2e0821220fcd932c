#include "addressing/ip.hpp"

#include <fmt/core.h>

#include "wire/bytes.hpp"

namespace uroce::addressing {

using wire::Gid;

bool is_unspecified(const Gid& address) {
    return address.is_ipv4() ? wire::load32(address.ipv4()) == 0 : address == Gid{};
}

bool is_unicast(const Gid& address) {
    const bool broadcast = address.is_ipv4() && wire::load32(address.ipv4()) == 0xffffffff;
    return !broadcast && !address.is_multicast() && !is_unspecified(address);
}

bool is_loopback(const Gid& address) {
    if (address.is_ipv4()) return address.ipv4()[0] == 127;
    return wire::load64(&address.bytes[0]) == 0 && wire::load64(&address.bytes[8]) == 1;
}

bool in_prefix(const Gid& address, const Gid& prefix, unsigned length) {
    if (!same_family(address, prefix)) return false;
    const unsigned bits = 128 - address_bits(prefix) + length;
    const unsigned whole = bits / 8;
    if (std::memcmp(address.bytes.data(), prefix.bytes.data(), whole) != 0) return false;
    return bits % 8 == 0 || (address.bytes[whole] ^ prefix.bytes[whole]) >> (8 - bits % 8) == 0;
}

wire::Mac group_mac(const Gid& group) {
    const auto& g = group.bytes;
    if (group.is_ipv4()) return {{1, 0, 0x5e, static_cast<uint8_t>(g[13] & 0x7f), g[14], g[15]}};
    return {{0x33, 0x33, g[12], g[13], g[14], g[15]}};
}

Gid solicited_node_group(const Gid& address) {
    const auto& a = address.bytes;
    return {{0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0xff, a[13], a[14], a[15]}};
}

std::string describe(const Gid& address, wire::VlanId vlan) {
    if (!vlan.tagged()) return address.to_string();
    return fmt::format("{} on VLAN {}", address.to_string(), vlan.value());
}

}  // namespace uroce::addressing
