// What IP says about an address.
#pragma once

#include <string>

#include "wire/address.hpp"

namespace uroce::addressing {

inline constexpr wire::Gid kAllNodes{{0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}};
inline constexpr wire::Gid kAllHosts{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 224, 0, 0, 1}};
inline constexpr uint8_t kDefaultHopLimit = 64;

inline bool same_family(const wire::Gid& a, const wire::Gid& b) {
    return a.is_ipv4() == b.is_ipv4();
}
inline unsigned address_bits(const wire::Gid& address) { return address.is_ipv4() ? 32 : 128; }

bool is_unspecified(const wire::Gid& address);
bool is_unicast(const wire::Gid& address);
bool is_loopback(const wire::Gid& address);
bool in_prefix(const wire::Gid& address, const wire::Gid& prefix, unsigned length);

wire::Mac group_mac(const wire::Gid& group);
wire::Gid solicited_node_group(const wire::Gid& address);

// For messages: "192.0.2.1", or "192.0.2.1 on VLAN 100".
std::string describe(const wire::Gid& address, wire::VlanId vlan);

}  // namespace uroce::addressing
