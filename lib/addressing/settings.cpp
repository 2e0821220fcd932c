#include "addressing/settings.hpp"

#include <set>
#include <utility>

#include "addressing/ip.hpp"
#include "base/error.hpp"

namespace uroce::addressing {
namespace {

void require_unicast(const wire::Gid& ip, std::string_view role) {
    if (!is_unicast(ip)) fail(EINVAL, "{} {} is not a unicast address", role, ip.to_string());
}

void require_unicast(const wire::Mac& mac) {
    if (mac.is_group()) fail(EINVAL, "MAC {} is a group address, not unicast", mac.to_string());
}

void require_prefix(const wire::Gid& ip, unsigned length) {
    if (length > address_bits(ip))
        fail(EINVAL, "{}/{} has a prefix longer than {} bits", ip.to_string(), length,
             address_bits(ip));
}

void validate_address(const Address& address) {
    require_unicast(address.ip, "address");
    require_prefix(address.ip, address.prefix_length);
    if (address.vlan.tagged() && address.vlan.value() > wire::VlanId::kHighest)
        fail(EINVAL, "VLAN {} is reserved; the highest is {}", address.vlan.value(),
             wire::VlanId::kHighest);
    if (address.mac) require_unicast(*address.mac);
    if (!address.gateway) return;
    require_unicast(*address.gateway, "gateway");
    if (!same_family(address.ip, *address.gateway))
        fail(EINVAL, "gateway {} is not in the family of address {}", address.gateway->to_string(),
             address.ip.to_string());
}

}  // namespace

void validate(const Settings& settings) {
    require_unicast(settings.mac);
    if (settings.roce.empty()) fail(EINVAL, "a device needs at least one RoCE version");

    std::set<std::pair<wire::Gid, wire::VlanId>> seen;
    for (const Address& address : settings.addresses) {
        validate_address(address);
        if (!seen.emplace(address.ip, address.vlan).second)
            fail(EEXIST, "the device already has address {}", describe(address.ip, address.vlan));
    }
    for (const Route& route : settings.routes) require_prefix(route.prefix, route.prefix_length);
    for (const StaticNeighbor& neighbor : settings.neighbors) {
        require_unicast(neighbor.ip, "neighbor");
        require_unicast(neighbor.mac);
    }
}

}  // namespace uroce::addressing
