#include "cm/sources.hpp"

#include <algorithm>

#include "addressing/ip.hpp"
#include "base/error.hpp"

namespace uroce::cm {
namespace {

using addressing::GidEntry;
using addressing::Stack;

// A scope names a kernel interface, and so a VLAN. A device that knows no such interface ignores
// it.
std::optional<wire::VlanId> vlan_of_scope(const Stack& stack, const Endpoint& endpoint) {
    if (endpoint.scope == 0 || !endpoint.ip.is_link_local()) return std::nullopt;
    const auto found = std::ranges::find(stack.gids(), endpoint.scope, &GidEntry::interface_index);
    return found == stack.gids().end() ? std::nullopt : std::optional(found->vlan);
}

// The first of the highest rank, among the GIDs that `pick` finds on each device.
std::optional<Source> best(Host& host, DeviceChoice choice, auto pick, auto rank) {
    std::optional<Source> found;
    int highest = -1;
    for (unsigned device = 0; device < host.device_count(); ++device) {
        if (!overlap(choice, device)) continue;
        const Stack& stack = host.device(device).stack;
        const std::optional<uint8_t> index = pick(stack);
        if (!index) continue;
        const GidEntry& entry = stack.gid(*index);
        if (rank(entry) <= highest) continue;
        highest = rank(entry);
        found = {device, entry.index, entry.address, entry.type};
    }
    return found;
}

// Any GID would do. One of the same family shows in a capture what the user expects.
std::optional<uint8_t> loopback_gid(const Stack& stack, const wire::Gid& destination) {
    const auto& gids = stack.gids();
    if (gids.empty()) return std::nullopt;
    const auto alike = std::ranges::find_if(gids, [&](const GidEntry& entry) {
        return addressing::same_family(entry.address, destination);
    });
    const GidEntry& entry = alike == gids.end() ? gids.front() : *alike;
    return stack.find_local(entry.address, entry.vlan);
}

}  // namespace

std::optional<Source> find_local(Host& host, DeviceChoice choice, const Endpoint& local) {
    return best(
        host, choice,
        [&](const Stack& stack) { return stack.find_local(local.ip, vlan_of_scope(stack, local)); },
        [](const GidEntry&) { return 0; });
}

std::optional<Source> find_source(Host& host, DeviceChoice choice, const Endpoint& destination) {
    const wire::Gid& ip = destination.ip;
    if (destination.is_loopback()) {
        return best(
            host, choice, [&](const Stack& stack) { return loopback_gid(stack, ip); },
            [](const GidEntry&) { return 0; });
    }
    return best(
        host, choice,
        [&](const Stack& stack) {
            return stack.find_source(ip, vlan_of_scope(stack, destination));
        },
        [&](const GidEntry& entry) {
            if (entry.address == ip) return 256;
            if (destination.scope != 0 && entry.interface_index == destination.scope) return 255;
            return addressing::in_prefix(ip, entry.address, entry.prefix_length)
                       ? 1 + entry.prefix_length
                       : 0;
        });
}

addressing::Path find_path(Host& host, const Route& route, Time now) {
    Stack& stack = host.device(route.source.device).stack;
    const auto entry = std::ranges::find(stack.gids(), route.source.gid_index, &GidEntry::index);
    if (entry == stack.gids().end() || entry->address != route.source.gid)
        fail(EADDRNOTAVAIL, "the device no longer has {}", route.source.gid.to_string());
    return stack.resolve({.gid_index = route.source.gid_index,
                          .destination = route.destination,
                          .flow_label = route.flow_label,
                          .hop_limit = route.hop_limit,
                          .traffic_class = route.traffic_class,
                          .sl = route.service_level},
                         now);
}

}  // namespace uroce::cm
