#include "fault/injector.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/text.hpp"

namespace uroce::fault {
namespace {

bool matches(const Rule& rule, const wire::Packet& packet, const Connection* connection,
             bool leaving) {
    const wire::Headers& headers = packet.headers;
    const wire::OpcodeInfo& info = wire::describe(headers.opcode);
    if (rule.opcodes && !rule.opcodes->test(std::to_underlying(headers.opcode))) return false;
    if (rule.vlan && *rule.vlan != packet.envelope.ethernet.vlan) return false;

    uint32_t sender = info.has(wire::kDeth) ? value(headers.source_qp) : 0;
    if (connection) sender = leaving ? connection->qpn : connection->peer_qpn;
    if (rule.qpn && *rule.qpn != value(headers.destination_qp) && *rule.qpn != sender) return false;
    if (!rule.psn) return true;

    // A response repeats its request's PSN, and is meant only if the rule says so.
    if (!connection || (!rule.opcodes && (info.is_response() || info.kind == wire::Kind::cnp)))
        return false;
    const bool ours = leaving != info.is_response();
    return headers.psn.since(ours ? connection->first_sent : connection->first_received) ==
           *rule.psn;
}

}  // namespace

bool Injector::Active::is_due() {
    const bool chosen = !rule.rate || static_cast<double>(random() >> 11) * 0x1p-53 < *rule.rate;
    // With nth alone, that one. With a count, rate or time as well, those from the nth on.
    ++matches;
    if (rule.nth && !rule.count && !rule.rate && !rule.has_lifetime()) return matches == rule.nth;
    return matches >= rule.nth.value_or(1) && chosen && hits < rule.count.value_or(UINT64_MAX);
}

void Injector::seed(uint64_t seed) {
    const std::scoped_lock lock(lock_);
    seed_ = seed;
    for (size_t index = 0; index < rules_.size(); ++index) reseed(index);
}

void Injector::reseed(size_t index) {
    std::seed_seq seeds{seed_ & UINT32_MAX, seed_ >> 32, uint64_t{index}};
    rules_[index].random.seed(seeds);
}

void Injector::add(const Rule& rule) {
    const std::scoped_lock lock(lock_);
    if (rules_.size() == kMaxRules) fail(ENOSPC, "a daemon has at most {} fault rules", kMaxRules);
    rules_.push_back({.rule = rule, .hits = rule.is_immediate()});
    reseed(rules_.size() - 1);
    if (rule.concerns_frames()) watches_frames_ = true;
}

void Injector::clear() {
    const std::scoped_lock lock(lock_);
    rules_.clear();
    watches_frames_ = false;
}

std::vector<std::pair<std::string, uint64_t>> Injector::hits_by_rule() const {
    const std::scoped_lock lock(lock_);
    std::vector<std::pair<std::string, uint64_t>> hits;
    hits.reserve(rules_.size());
    for (const Active& active : rules_) hits.emplace_back(active.rule.text, active.hits);
    return hits;
}

void Injector::note(const Connection& connection) {
    const std::scoped_lock lock(lock_);
    connections_[{connection.device, {}, connection.qpn}] = &connection;
    connections_[{connection.device, connection.peer, connection.peer_qpn}] = &connection;
}

void Injector::forget(const Connection& connection) {
    const std::scoped_lock lock(lock_);
    for (const End& end : {End{connection.device, {}, connection.qpn},
                           End{connection.device, connection.peer, connection.peer_qpn}})
        if (const auto found = connections_.find(end);
            found != connections_.end() && found->second == &connection)
            connections_.erase(found);
}

const Connection* Injector::find(const wire::Packet& packet, std::string_view device,
                                 bool leaving) const {
    const auto found =
        connections_.find({device, leaving ? packet.envelope.destination : wire::Gid{},
                           value(packet.headers.destination_qp)});
    return found == connections_.end() ? nullptr : found->second;
}

std::optional<Hit> Injector::judge(const wire::Packet& packet, std::string_view device,
                                   Passage passage, Time now) {
    const std::scoped_lock lock(lock_);
    const bool leaving = passage == Passage::leaving;
    const Connection* connection = find(packet, device, leaving);
    std::optional<Hit> hit;
    for (Active& active : rules_) {
        const Rule& rule = active.rule;
        if (!rule.concerns_frames() || !rule.applies_to(device) || now >= active.end ||
            (passage == Passage::arriving_within && rule.device.empty()) ||
            !matches(rule, packet, connection, leaving) || !active.is_due() || hit)
            continue;

        if (active.hits++ == 0 && rule.has_lifetime()) active.end = now + *rule.time;
        uint32_t own_qp = value(leaving ? packet.headers.source_qp : packet.headers.destination_qp);
        if (connection) own_qp = connection->qpn;
        hit = {rule.action, rule.effect_time(), rule.qpn.value_or(own_qp), active.random(),
               rule.text};
    }
    return hit;
}

bool Injector::watches_verb(std::string_view verb) const {
    const std::scoped_lock lock(lock_);
    return std::ranges::any_of(rules_, [&](const Active& a) { return a.rule.verb == verb; });
}

void Injector::judge_call(std::string_view verb, std::string_view device) {
    const std::scoped_lock lock(lock_);
    Active* hit = nullptr;
    for (Active& active : rules_)
        if (active.rule.verb == verb && active.rule.applies_to(device) && active.is_due() && !hit)
            hit = &active;
    if (!hit) return;
    ++hit->hits;
    throw Blameless(hit->rule.error,
                    fmt::format("ibv_{} failed by fault rule {}", verb, quote(hit->rule.text)),
                    NamesCall::yes);
}

abi::Capabilities Injector::limits(std::string_view device) const {
    const std::scoped_lock lock(lock_);
    abi::Capabilities limits;
    for (const Active& active : rules_)
        if (active.rule.applies_to(device))
            for (const auto& [limit, value] : active.rule.limits) limits.*limit = value;
    return limits;
}

}  // namespace uroce::fault
