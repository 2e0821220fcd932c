// A device's place in the network, from the configuration file, the kernel or the command line.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "wire/address.hpp"

namespace uroce::addressing {

struct Address {
    wire::Gid ip;
    uint8_t prefix_length = 0;  // counted in the address's own family
    wire::VlanId vlan;
    std::optional<wire::Mac> mac;  // the device's if unset
    std::optional<wire::Gid> gateway;
    uint32_t interface_index = 0;  // of the kernel interface that has this address, if any

    bool operator==(const Address&) const = default;
};

struct Route {
    wire::Gid prefix;
    uint8_t prefix_length = 0;
    wire::VlanId vlan;
    std::optional<wire::Gid> gateway;  // on link if unset
    uint32_t metric = 0;

    bool operator==(const Route&) const = default;
};

struct StaticNeighbor {
    wire::Gid ip;
    wire::Mac mac;
    std::optional<wire::VlanId> vlan;  // every VLAN if unset

    bool operator==(const StaticNeighbor&) const = default;
};

struct Settings {
    wire::Mac mac;
    uint32_t mtu = 4200;  // Ethernet's
    std::vector<wire::RoceType> roce{wire::RoceType::v2};
    std::vector<Address> addresses;  // GIDs follow the link-local one, in this order
    std::vector<Route> routes;
    std::vector<StaticNeighbor> neighbors;
    // Set when the device shares a kernel interface: the kernel then answers for its own addresses.
    uint32_t interface_index = 0;

    bool operator==(const Settings&) const = default;
};

// Throws EEXIST for an address that is there twice, and EINVAL for whatever else cannot work.
void validate(const Settings& settings);

}  // namespace uroce::addressing
