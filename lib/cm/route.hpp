#pragma once

#include <cstdint>

#include "wire/address.hpp"

namespace uroce::cm {

// An entry of a device's GID table, which also settles the VLAN and the source MAC.
struct Source {
    unsigned device = 0;
    uint8_t gid_index = 0;
    wire::Gid gid;
    wire::RoceType type = wire::RoceType::v2;
};

// The way to a peer, for the manager's messages and for the connection's data alike.
struct Route {
    Source source;
    wire::Gid destination;
    uint8_t traffic_class = 0;
    uint8_t hop_limit = 64;
    uint8_t service_level = 0;
    uint32_t flow_label = 0;
};

}  // namespace uroce::cm
