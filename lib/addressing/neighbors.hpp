// The MACs of neighbours: when to ask for them, and for how long to believe the answers.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "base/time.hpp"
#include "wire/address.hpp"

namespace uroce::addressing {

inline constexpr size_t kMaxNeighbors = 1U << 16;

struct NeighborKey {
    wire::VlanId vlan;
    wire::Gid ip;

    auto operator<=>(const NeighborKey&) const = default;
};

class Neighbors {
public:
    // Asks the whole link, or only the MAC that the neighbour last had.
    using Probe = std::function<void(const NeighborKey&, std::optional<wire::Mac>)>;
    // A neighbour has a new MAC, or has failed.
    using Changed = std::function<void(const NeighborKey&)>;

    Neighbors(Probe probe, Changed changed)
        : probe_(std::move(probe)), changed_(std::move(changed)) {}

    // A neighbour is kept current from its first hold to its last release.
    void hold(const NeighborKey& key, Time now);
    void release(const NeighborKey& key);
    // Gives a held neighbour that has failed a fresh start.
    void retry(const NeighborKey& key, Time now);
    void retry_all(Time now);

    std::optional<wire::Mac> mac(const NeighborKey& key) const;
    bool is_pending(const NeighborKey& key) const;
    bool has_room_for(const NeighborKey& key) const;
    void forget_unused();

    // The neighbour has answered or announced itself. Ignored if nobody asked for it.
    void confirm(const NeighborKey& key, wire::Mac mac, Time now);
    // The neighbour has asked for this device, so traffic is likely to follow.
    void introduce(const NeighborKey& key, wire::Mac mac, Time now);

    void tick(Time now);
    Time next_deadline() const { return timers_.empty() ? kNever : timers_.begin()->first; }

private:
    enum class State : uint8_t { resolving, reachable, refreshing, failed };

    struct Neighbor {
        State state = State::resolving;
        unsigned probes = 0;  // sent in this state
        unsigned holds = 0;
        std::optional<wire::Mac> mac;
        Time deadline = kNever;

        void enter(State next) {
            state = next;
            probes = 0;
        }
    };
    using Table = std::map<NeighborKey, Neighbor>;

    void expire(Table::iterator entry, Time now);
    void send_probe(Table::iterator entry, Time now);
    void schedule(Table::iterator entry, Time deadline);
    Table::iterator forget(Table::iterator entry);

    Probe probe_;
    Changed changed_;
    Table table_;
    std::set<std::pair<Time, NeighborKey>> timers_;
};

}  // namespace uroce::addressing
