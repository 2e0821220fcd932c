#include "addressing/hops.hpp"

#include "addressing/ip.hpp"
#include "base/error.hpp"

namespace uroce::addressing {
namespace {

constexpr Duration kSweepInterval = std::chrono::seconds(10);
constexpr size_t kSweepSlack = 1024;

uint64_t through_port(wire::Mac mac) { return mac.to_integer() | NextHop::kPort; }

// The MAC that a link-local address was made from, if it was.
std::optional<wire::Mac> embedded_mac(const wire::Gid& address) {
    const auto& a = address.bytes;
    const wire::Mac mac{{static_cast<uint8_t>(a[8] ^ 2), a[9], a[10], a[13], a[14], a[15]}};
    if (wire::Gid::link_local(mac) != address) return std::nullopt;
    return mac;
}

}  // namespace

// A waiter may hold a path, and so the hop that holds it.
Hops::~Hops() {
    for (const auto& [key, hop] : hops_) hop->waiters.clear();
}

std::shared_ptr<const NextHop> Hops::get(const GidEntry& source, const wire::Gid& destination,
                                         Time now) {
    const Key key{destination, source.address, source.vlan, source.type, source.mac};
    const auto known = hops_.find(key);
    const Way way = known == hops_.end() ? find_way(key) : known->second->way;
    if (!way.exists())
        fail(ENETUNREACH, "no route to {} from {}", destination.to_string(),
             describe(source.address, source.vlan));
    if (way.neighbor) neighbors_.retry(*way.neighbor, now);
    if (known != hops_.end()) return known->second;

    if (hops_.size() > 2 * size_after_sweep_ + kSweepSlack) sweep();
    if (way.neighbor) make_room(*way.neighbor);
    const auto& hop = hops_[key] = std::make_shared<Hop>();
    follow(*hop, way, now);
    next_sweep_ = std::min(next_sweep_, now + kSweepInterval);
    return hop;
}

Hops::Way Hops::find_way(const Key& key) const {
    const GidEntry* source = table_.find(key.source, key.vlan, key.type);
    if (!source || source->mac != key.source_mac) return {};
    if (key.destination.is_multicast())
        return {through_port(group_mac(key.destination)) | NextHop::kLoopback};
    if (const GidEntry* own = table_.find(key.destination, key.vlan, key.type))
        return {own->mac.to_integer() | NextHop::kLoopback};

    const auto via = routes_.via(*source, key.destination);
    if (!via) return {};
    const NeighborKey neighbor{key.vlan, *via};
    auto mac = static_mac(neighbor);
    // A RoCE v1 peer may have no IP stack to ask.
    if (!mac && key.type == wire::RoceType::v1) mac = embedded_mac(key.destination);
    if (mac) return {through_port(*mac)};
    return {.neighbor = neighbor};
}

std::optional<wire::Mac> Hops::static_mac(const NeighborKey& neighbor) const {
    std::optional<wire::Mac> on_every_vlan;
    for (const StaticNeighbor& entry : settings_.neighbors) {
        if (entry.ip != neighbor.ip) continue;
        if (entry.vlan == neighbor.vlan) return entry.mac;
        if (!entry.vlan) on_every_vlan = entry.mac;
    }
    return on_every_vlan;
}

void Hops::make_room(const NeighborKey& neighbor) {
    if (neighbors_.has_room_for(neighbor)) return;
    sweep();
    neighbors_.forget_unused();
    if (!neighbors_.has_room_for(neighbor))
        fail(ENOBUFS, "the neighbor table is full: {} are in use, which leaves no room for {}",
             kMaxNeighbors, describe(neighbor.ip, neighbor.vlan));
}

void Hops::follow(Hop& hop, const Way& way, Time now) {
    leave_neighbor(hop);
    hop.way = way;
    if (way.neighbor) {
        neighbors_.hold(*way.neighbor, now);
        followers_[*way.neighbor].insert(&hop);
    }
    publish(hop);
}

void Hops::leave_neighbor(Hop& hop) {
    if (!hop.way.neighbor) return;
    neighbors_.release(*hop.way.neighbor);
    const auto followers = followers_.find(*hop.way.neighbor);
    followers->second.erase(&hop);
    if (followers->second.empty()) followers_.erase(followers);
}

void Hops::publish(Hop& hop) {
    uint64_t target = hop.way.target;
    if (hop.way.neighbor)
        if (const auto mac = neighbors_.mac(*hop.way.neighbor)) target = through_port(*mac);
    hop.target.store(target, std::memory_order_release);

    if (is_pending(hop)) return;
    for (Resolved& waiter : std::exchange(hop.waiters, {}))
        due_callbacks_.emplace_back([waiter = std::move(waiter), target] { waiter(target != 0); });
}

bool Hops::is_pending(const Hop& hop) const {
    return hop.way.neighbor && neighbors_.is_pending(*hop.way.neighbor);
}

void Hops::when_resolved(const NextHop& next_hop, Resolved callback) {
    const auto& hop = static_cast<const Hop&>(next_hop);
    if (is_pending(hop))
        hop.waiters.push_back(std::move(callback));
    else
        callback(hop.target.load(std::memory_order_relaxed) != 0);
}

void Hops::settings_changed(Time now) {
    sweep();
    for (const auto& [key, hop] : hops_) follow(*hop, find_way(key), now);
}

void Hops::neighbor_changed(const NeighborKey& neighbor) {
    const auto followers = followers_.find(neighbor);
    if (followers == followers_.end()) return;
    for (Hop* hop : followers->second) publish(*hop);
}

void Hops::run_callbacks() {
    for (const auto& callback : std::exchange(due_callbacks_, {})) callback();
}

void Hops::tick(Time now) {
    if (now < next_sweep_) return;
    sweep();
    next_sweep_ = hops_.empty() ? kNever : now + kSweepInterval;
}

// Drops the hops that no path holds and nobody waits for.
void Hops::sweep() {
    std::erase_if(hops_, [&](const auto& entry) {
        const auto& hop = entry.second;
        if (hop.use_count() > 1 || !hop->waiters.empty()) return false;
        leave_neighbor(*hop);
        return true;
    });
    size_after_sweep_ = hops_.size();
}

}  // namespace uroce::addressing
