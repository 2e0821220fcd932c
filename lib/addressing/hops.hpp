// The next hops that paths share, kept current as addresses, routes and neighbours change.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "addressing/gid_table.hpp"
#include "addressing/neighbors.hpp"
#include "addressing/path.hpp"
#include "addressing/routes.hpp"

namespace uroce::addressing {

class Hops {
public:
    using Resolved = std::function<void(bool reachable)>;

    Hops(const Settings& settings, const GidTable& table, const Routes& routes,
         Neighbors& neighbors)
        : settings_(settings), table_(table), routes_(routes), neighbors_(neighbors) {}
    Hops(const Hops&) = delete;
    ~Hops();

    // Throws ENETUNREACH or ENOBUFS.
    std::shared_ptr<const NextHop> get(const GidEntry& source, const wire::Gid& destination,
                                       Time now);
    void when_resolved(const NextHop& hop, Resolved callback);

    void settings_changed(Time now);
    void neighbor_changed(const NeighborKey& neighbor);
    // Callbacks wait for this, so that they never find the tables half changed.
    void run_callbacks();

    void tick(Time now);
    Time next_deadline() const { return next_sweep_; }

private:
    // A path's header holds its source MAC, so a GID that returns with another is another source.
    struct Key {
        wire::Gid destination;
        wire::Gid source;
        wire::VlanId vlan;
        wire::RoceType type;
        wire::Mac source_mac;

        auto operator<=>(const Key&) const = default;
    };
    // A target that is known without asking, or the neighbour to ask, or neither: no way at all.
    struct Way {
        uint64_t target = 0;
        std::optional<NeighborKey> neighbor;

        bool exists() const { return target != 0 || neighbor; }
    };
    struct Hop : NextHop {
        Way way;
        mutable std::vector<Resolved> waiters;
    };

    Way find_way(const Key& key) const;
    std::optional<wire::Mac> static_mac(const NeighborKey& neighbor) const;
    void make_room(const NeighborKey& neighbor);
    void follow(Hop& hop, const Way& way, Time now);
    void leave_neighbor(Hop& hop);
    void publish(Hop& hop);
    bool is_pending(const Hop& hop) const;
    void sweep();

    const Settings& settings_;
    const GidTable& table_;
    const Routes& routes_;
    Neighbors& neighbors_;

    std::map<Key, std::shared_ptr<Hop>> hops_;
    std::map<NeighborKey, std::set<Hop*>> followers_;
    std::vector<std::function<void()>> due_callbacks_;
    Time next_sweep_ = kNever;
    size_t size_after_sweep_ = 0;
};

}  // namespace uroce::addressing
