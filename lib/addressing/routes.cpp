#include "addressing/routes.hpp"

#include <algorithm>
#include <utility>

#include "addressing/ip.hpp"

namespace uroce::addressing {
namespace {

bool covers(const Route& route, const wire::Gid& destination, std::optional<wire::VlanId> vlan) {
    return route.vlan == vlan.value_or(route.vlan) &&
           in_prefix(destination, route.prefix, route.prefix_length);
}

// A group or a link-local address needs no route, only an address to speak from.
const GidEntry* source_on_link(const GidTable& table, const wire::Gid& destination,
                               std::optional<wire::VlanId> vlan) {
    const auto& entries = table.entries();
    if (vlan) return nearest(entries, destination, *vlan);
    const GidEntry* fallback = nullptr;
    for (const GidEntry& entry : entries) {
        if (!same_family(entry.address, destination)) continue;
        if (entry.address.is_link_local() == destination.is_link_local())
            return nearest(entries, destination, entry.vlan);
        if (!fallback) fallback = nearest(entries, destination, entry.vlan);
    }
    return fallback;
}

}  // namespace

Routes::Routes(const GidTable& table, const std::vector<Route>& routes) {
    for (const GidEntry& gid : table.entries()) {
        entries_.push_back({{gid.address, gid.prefix_length, gid.vlan}});
        if (gid.gateway) entries_.push_back({{gid.address, 0, gid.vlan, gid.gateway}, gid.address});
    }
    for (const Route& route : routes) entries_.push_back({route});
    std::ranges::stable_sort(entries_, {}, [](const Entry& entry) {
        return std::pair(-entry.route.prefix_length, entry.route.metric);
    });
}

std::optional<wire::Gid> Routes::via(const GidEntry& source, const wire::Gid& destination) const {
    if (destination.is_link_local()) return destination;
    const auto best = std::ranges::find_if(entries_, [&](const Entry& entry) {
        return covers(entry.route, destination, source.vlan);
    });
    if (best == entries_.end()) return std::nullopt;
    // An address's own gateway comes before the other default routes of its VLAN.
    if (best->route.prefix_length == 0 && source.gateway) return source.gateway;
    return best->route.gateway.value_or(destination);
}

const GidEntry* Routes::source(const GidTable& table, const wire::Gid& destination,
                               std::optional<wire::VlanId> vlan) const {
    if (const GidEntry* own = table.find(destination, vlan)) return own;
    if (destination.is_multicast() || destination.is_link_local())
        return source_on_link(table, destination, vlan);
    if (!is_unicast(destination)) return nullptr;

    for (const auto& [route, owner] : entries_) {
        if (!covers(route, destination, vlan)) continue;
        if (owner) return table.find(*owner, route.vlan);
        // The gateway's subnet chooses among several addresses, unless it is only link-local.
        const auto& gateway = route.gateway;
        const bool by_gateway =
            gateway && !gateway->is_link_local() && same_family(*gateway, destination);
        if (const GidEntry* entry =
                nearest(table.entries(), by_gateway ? *gateway : destination, route.vlan))
            return entry;
    }
    return nullptr;
}

}  // namespace uroce::addressing
