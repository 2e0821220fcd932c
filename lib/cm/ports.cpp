#include "cm/ports.hpp"

#include <algorithm>
#include <ranges>

#include "addressing/ip.hpp"
#include "base/error.hpp"

namespace uroce::cm {
namespace {

constexpr uint32_t kFirstEphemeral = 32768;
constexpr uint32_t kEphemeralCount = 61000 - kFirstEphemeral;

// An IPv6 wildcard takes IPv4 too, unless told otherwise.
bool keeps_to_family(const Id& id, const Endpoint& local) {
    return id.family_only.value_or(local.ip.is_ipv4());
}

bool listens_for(const Id& id, const wire::Gid& address, bool from_self) {
    if (!id.local.is_deviceless()) return id.local.ip == address;
    return (id.local.is_wildcard() || from_self) &&
           (addressing::same_family(id.local.ip, address) || !keeps_to_family(id, id.local));
}

DeviceChoice devices_of(const Id& id) {
    return id.route ? DeviceChoice(id.route->source.device) : id.choice;
}

bool are_distinct(const Endpoint& a, const Endpoint& b) {
    return !a.is_deviceless() && !b.is_deviceless() && a.ip != b.ip;
}

// Whether the two can have the same local port and still be told apart.
bool can_share_port(const Id& other, const Endpoint& local, const Endpoint& remote) {
    return are_distinct(local, other.local) || are_distinct(remote, other.remote) ||
           (remote.port != 0 && other.remote.port != 0 && remote.port != other.remote.port);
}

auto with_key(auto& map, uint64_t key) {
    const auto [begin, end] = map.equal_range(key);
    return std::ranges::subrange(begin, end);
}

}  // namespace

void Ports::bind(Id& id, Endpoint local, const Endpoint& remote) {
    if (local.port == 0)
        local.port = free_port(id, local, remote);
    else
        check_free(id, local, id.reuse_address);
    id.local = local;
    holders_.emplace(id.service_id(local.port), &id);
}

void Ports::claim(Id& id) {
    if (id.reuse_address) check_free(id, id.local, false);
    id.reuse_address = false;
}

void Ports::release(const Id& id) {
    const auto holders = with_key(holders_, id.service_id(id.local.port));
    const auto found =
        std::ranges::find_if(holders, [&](const auto& entry) { return entry.second == &id; });
    if (found != holders.end()) holders_.erase(found);
}

Id* Ports::find_listener(uint64_t service_id, unsigned device, const wire::Gid& address,
                         bool from_self) const {
    for (const auto& [key, id] : with_key(holders_, service_id)) {
        if (id->state == Id::State::listening && overlap(devices_of(*id), device) &&
            listens_for(*id, address, from_self))
            return id;
    }
    return nullptr;
}

bool Ports::has_listener(uint64_t service_id, unsigned device) const {
    return std::ranges::any_of(with_key(holders_, service_id), [&](const auto& entry) {
        const Id& id = *entry.second;
        return id.state == Id::State::listening && overlap(devices_of(id), device);
    });
}

uint16_t Ports::free_port(const Id& id, const Endpoint& local, const Endpoint& remote) {
    for (uint32_t tries = 0; tries < kEphemeralCount; ++tries) {
        last_ephemeral_ = (last_ephemeral_ + 1) % kEphemeralCount;
        const uint16_t port = kFirstEphemeral + last_ephemeral_;
        if (std::ranges::all_of(with_key(holders_, id.service_id(port)), [&](const auto& entry) {
                return can_share_port(*entry.second, local, remote);
            }))
            return port;
    }
    fail(EADDRNOTAVAIL, "all {} ephemeral ports are taken", kEphemeralCount);
}

void Ports::check_free(const Id& id, const Endpoint& local, bool sharing) const {
    for (const auto& [key, other] : with_key(holders_, id.service_id(local.port))) {
        // Programs that are each shown a device of their own act as separate hosts.
        if (other == &id || (sharing && other->reuse_address) || !overlap(id.choice, other->choice))
            continue;
        if (!addressing::same_family(local.ip, other->local.ip) && keeps_to_family(id, local) &&
            keeps_to_family(*other, other->local))
            continue;
        const bool by_wildcard = local.is_deviceless() || other->local.is_deviceless();
        if (!by_wildcard && local.ip != other->local.ip) continue;
        const std::string holder =
            other->owner.uid == id.owner.uid
                ? fmt::format("process {} holds {}", other->owner.pid, other->local.to_string())
                : "another user holds the port";
        fail(by_wildcard ? EADDRNOTAVAIL : EADDRINUSE, "{} is in use: {}", local.to_string(),
             holder);
    }
}

}  // namespace uroce::cm
