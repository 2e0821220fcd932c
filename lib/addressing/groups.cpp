#include "addressing/groups.hpp"

#include "addressing/ip.hpp"
#include "base/error.hpp"

namespace uroce::addressing {
namespace {

using namespace std::chrono_literals;
using wire::Gid;

constexpr Duration kRepeatInterval = 1s;
constexpr Duration kLongestAnswerDelay = 1s;
constexpr Duration kLegacyQuerierTimeout = 260s;

// Every host is in the all-hosts groups, and an interface-local group never leaves the host.
bool needs_report(const Gid& group) {
    if (group.is_ipv4()) return group != kAllHosts;
    return group != kAllNodes && (group.bytes[1] & 0xf) >= 2;
}

}  // namespace

void Groups::join(const Gid& group, Time now) {
    if (!group.is_multicast()) fail(EINVAL, "{} is not a multicast group", group.to_string());
    if (++joins_[group] == 1) report_everywhere({group, GroupNews::joined}, now);
}

void Groups::leave(const Gid& group, Time now) {
    const auto joined = joins_.find(group);
    if (joined == joins_.end()) fail(EINVAL, "group {} has not been joined", group.to_string());
    if (--joined->second > 0) return;
    joins_.erase(joined);
    report_everywhere({group, GroupNews::left}, now);
}

void Groups::announce(Time now) {
    for (const Segment segment : segments()) {
        std::vector<GroupRecord> records;
        for (const Gid& group : memberships(segment)) records.push_back({group, GroupNews::joined});
        report_twice(segment, records, now);
    }
}

std::set<Gid> Groups::listened_to() const {
    std::set<Gid> groups;
    for (const auto& [group, count] : joins_) groups.insert(group);
    for (const GidEntry& entry : link_.table.entries()) {
        groups.insert(entry.address.is_ipv4() ? kAllHosts : kAllNodes);
        if (!entry.address.is_ipv4()) groups.insert(solicited_node_group(entry.address));
    }
    return groups;
}

bool Groups::receive(const Datagram& datagram, Time now) {
    const auto query = parse_group_query(datagram);
    const Segment segment{datagram.ethernet.vlan, datagram.source.is_ipv4()};
    const GidEntry* from = query ? speaker(segment) : nullptr;
    if (!from) return false;

    Reporter& reporter = reporters_[segment];
    if (query->legacy) reporter.legacy_until = now + kLegacyQuerierTimeout;
    for (const Gid& group : memberships(segment))
        if (group == query->group.value_or(group))
            reporter.pending.emplace(group, GroupNews::member);
    // The MAC spreads the answers of a link's hosts over time.
    const Duration delay =
        std::min(query->max_response_time / 2, kLongestAnswerDelay) * from->mac.bytes.back() / 256;
    if (!reporter.pending.empty()) reporter.deadline = std::min(reporter.deadline, now + delay);
    return true;
}

void Groups::tick(Time now) {
    for (auto& [segment, reporter] : reporters_) {
        if (now < reporter.deadline) continue;
        reporter.deadline = kNever;
        std::vector<GroupRecord> records;
        for (const auto& [group, news] : std::exchange(reporter.pending, {}))
            records.push_back({group, news});
        send(segment, records, now);
    }
}

Time Groups::next_deadline() const {
    Time deadline = kNever;
    for (const auto& [segment, reporter] : reporters_)
        deadline = std::min(deadline, reporter.deadline);
    return deadline;
}

std::set<Groups::Segment> Groups::segments() const {
    std::set<Segment> segments;
    for (const GidEntry& entry : link_.table.entries())
        segments.insert({entry.vlan, entry.address.is_ipv4()});
    return segments;
}

const GidEntry* Groups::speaker(Segment segment) const {
    const Gid peer = segment.ipv4 ? kAllHosts : Gid::link_local({});
    return nearest(link_.table.entries(), peer, segment.vlan);
}

std::set<Gid> Groups::memberships(Segment segment) const {
    std::set<Gid> groups;
    for (const auto& [group, count] : joins_)
        if (group.is_ipv4() == segment.ipv4 && needs_report(group)) groups.insert(group);
    if (segment.ipv4) return groups;
    for (const GidEntry& entry : link_.table.entries())
        if (entry.vlan == segment.vlan && !entry.address.is_ipv4() && !entry.kernel_answers)
            groups.insert(solicited_node_group(entry.address));
    return groups;
}

void Groups::report_everywhere(const GroupRecord& record, Time now) {
    if (!needs_report(record.group)) return;
    for (const Segment segment : segments())
        if (segment.ipv4 == record.group.is_ipv4()) report_twice(segment, {record}, now);
}

// Nothing acknowledges a report, so it is repeated.
void Groups::report_twice(Segment segment, const std::vector<GroupRecord>& records, Time now) {
    if (records.empty()) return;
    send(segment, records, now);
    Reporter& reporter = reporters_[segment];
    for (const auto& [group, news] : records) reporter.pending[group] = news;
    reporter.deadline = std::min(reporter.deadline, now + kRepeatInterval);
}

void Groups::send(Segment segment, const std::vector<GroupRecord>& records, Time now) {
    if (const GidEntry* from = speaker(segment))
        send_group_reports(link_, *from, records, now < reporters_[segment].legacy_until);
}

}  // namespace uroce::addressing
