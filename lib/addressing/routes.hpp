// The way to a destination: the addresses' own subnets and gateways, and the settings' routes.
#pragma once

#include <optional>
#include <vector>

#include "addressing/gid_table.hpp"

namespace uroce::addressing {

class Routes {
public:
    Routes() = default;
    Routes(const GidTable& table, const std::vector<Route>& routes);

    // The neighbour that takes this source's frames for that destination. Never on another VLAN.
    std::optional<wire::Gid> via(const GidEntry& source, const wire::Gid& destination) const;
    // The entry to send from, or null.
    const GidEntry* source(const GidTable& table, const wire::Gid& destination,
                           std::optional<wire::VlanId> vlan) const;

private:
    struct Entry {
        Route route;
        std::optional<wire::Gid> owner;  // the address whose gateway this is
    };

    std::vector<Entry> entries_;  // best first
};

}  // namespace uroce::addressing
