// Multicast membership, and when switches and routers hear of it. A QP attaches to a group without
// naming a VLAN, so a group is reported on every VLAN that has an address of its family.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "addressing/group_messages.hpp"

namespace uroce::addressing {

class Groups {
public:
    explicit Groups(const Link& link) : link_(link) {}

    void join(const wire::Gid& group, Time now);
    void leave(const wire::Gid& group, Time now);
    // Reports every group anew.
    void announce(Time now);
    // Those joined, and those that queries and neighbour discovery are sent to.
    std::set<wire::Gid> listened_to() const;

    // Returns whether the datagram was a query on one of the device's VLANs.
    bool receive(const Datagram& datagram, Time now);
    void tick(Time now);
    Time next_deadline() const;

private:
    // Where a querier may live: one family on one VLAN.
    struct Segment {
        wire::VlanId vlan;
        bool ipv4 = false;

        auto operator<=>(const Segment&) const = default;
    };
    struct Reporter {
        std::map<wire::Gid, GroupNews> pending;
        Time deadline = kNever;
        Time legacy_until = Time::min();
    };

    std::set<Segment> segments() const;
    const GidEntry* speaker(Segment segment) const;
    std::set<wire::Gid> memberships(Segment segment) const;
    void report_everywhere(const GroupRecord& record, Time now);
    void report_twice(Segment segment, const std::vector<GroupRecord>& records, Time now);
    void send(Segment segment, const std::vector<GroupRecord>& records, Time now);

    const Link& link_;
    std::map<wire::Gid, unsigned> joins_;
    std::map<Segment, Reporter> reporters_;
};

}  // namespace uroce::addressing
