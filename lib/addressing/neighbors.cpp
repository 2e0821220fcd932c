#include "addressing/neighbors.hpp"

namespace uroce::addressing {
namespace {

using namespace std::chrono_literals;

constexpr unsigned kProbes = 6;  // before a neighbour counts as failed
constexpr unsigned kUnicastProbes = 3;
constexpr Duration kResolveInterval = 500ms;
constexpr Duration kProbeInterval = 1s;
constexpr unsigned kEagerProbesAfterFailure = 30;
constexpr Duration kPatientProbeInterval = 5s;
constexpr Duration kReachableTime = 30s;
// Strangers must not be able to fill the table.
constexpr size_t kMaxIntroduced = kMaxNeighbors / 2;

}  // namespace

void Neighbors::hold(const NeighborKey& key, Time now) {
    const auto [entry, is_new] = table_.try_emplace(key);
    ++entry->second.holds;
    if (is_new) send_probe(entry, now);
}

void Neighbors::release(const NeighborKey& key) { --table_.at(key).holds; }

void Neighbors::retry(const NeighborKey& key, Time now) {
    const auto entry = table_.find(key);
    if (entry == table_.end() || entry->second.state != State::failed) return;
    entry->second.enter(State::resolving);
    send_probe(entry, now);
}

void Neighbors::retry_all(Time now) {
    for (const auto& [key, neighbor] : table_)
        if (neighbor.holds > 0) retry(key, now);
}

std::optional<wire::Mac> Neighbors::mac(const NeighborKey& key) const {
    const auto entry = table_.find(key);
    return entry == table_.end() ? std::nullopt : entry->second.mac;
}

bool Neighbors::is_pending(const NeighborKey& key) const {
    return table_.at(key).state == State::resolving;
}

bool Neighbors::has_room_for(const NeighborKey& key) const {
    return table_.size() < kMaxNeighbors || table_.contains(key);
}

void Neighbors::forget_unused() {
    for (auto entry = table_.begin(); entry != table_.end();)
        entry = entry->second.holds == 0 ? forget(entry) : std::next(entry);
}

void Neighbors::confirm(const NeighborKey& key, wire::Mac mac, Time now) {
    const auto entry = table_.find(key);
    if (entry == table_.end() || mac.is_group()) return;
    entry->second.enter(State::reachable);
    schedule(entry, now + kReachableTime);
    if (std::exchange(entry->second.mac, mac) != mac) changed_(key);
}

void Neighbors::introduce(const NeighborKey& key, wire::Mac mac, Time now) {
    if (table_.size() < kMaxIntroduced && !mac.is_group()) table_.try_emplace(key);
    confirm(key, mac, now);
}

void Neighbors::tick(Time now) {
    while (!timers_.empty() && next_deadline() <= now)
        expire(table_.find(timers_.begin()->second), now);
}

void Neighbors::expire(Table::iterator entry, Time now) {
    Neighbor& neighbor = entry->second;
    if (neighbor.holds == 0) {
        forget(entry);
        return;
    }
    if (neighbor.state == State::reachable) {
        neighbor.enter(State::refreshing);
    } else if (neighbor.state != State::failed && neighbor.probes == kProbes) {
        neighbor.enter(State::failed);
        neighbor.mac.reset();
        changed_(entry->first);
    }
    send_probe(entry, now);
}

void Neighbors::send_probe(Table::iterator entry, Time now) {
    Neighbor& neighbor = entry->second;
    probe_(entry->first, neighbor.probes < kUnicastProbes ? neighbor.mac : std::nullopt);
    ++neighbor.probes;
    Duration interval = neighbor.state == State::resolving ? kResolveInterval : kProbeInterval;
    if (neighbor.probes > kEagerProbesAfterFailure) interval = kPatientProbeInterval;
    schedule(entry, now + interval);
}

void Neighbors::schedule(Table::iterator entry, Time deadline) {
    timers_.erase({std::exchange(entry->second.deadline, deadline), entry->first});
    timers_.emplace(deadline, entry->first);
}

Neighbors::Table::iterator Neighbors::forget(Table::iterator entry) {
    timers_.erase({entry->second.deadline, entry->first});
    return table_.erase(entry);
}

}  // namespace uroce::addressing
