#include "worker/impairments.hpp"

#include <utility>

#include "wire/ecn.hpp"
#include "worker/mbuf.hpp"

namespace uroce::worker {

using fault::Action;
using transport::Counter;

Impairments::~Impairments() {
    for (const auto& [time, journey] : held_) free_frame(journey.frame);
}

void Impairments::apply_rules(Journey journey, fault::Passage passage, Time now) {
    wire::Packet packet;
    std::optional<fault::Hit> hit;
    if (wire::parse(bytes_of(journey.frame), packet) == wire::Parsed::roce)
        best_effort([&] { hit = nic_.faults.judge(packet, nic_.name, passage, now); });
    if (hit) return apply(*hit, journey, packet, now);
    if (journey.target) record(journey, "");
    overtake(journey);
}

void Impairments::apply(const fault::Hit& hit, Journey journey, const wire::Packet& packet,
                        Time now) {
    // Past the BTH's one variable byte, so that the ICRC always notices.
    const wire::Bytes covered = packet.datagram.subspan(network_size(packet.envelope.network) + 5);
    const size_t victim =
        &covered[hit.random / 8 % covered.size()] - bytes_of(journey.frame).data();
    if (!make_writable(journey.frame)) return;
    const wire::MutableBytes bytes = bytes_of(journey.frame);
    if (hit.action == Action::corrupt) bytes[victim] ^= 1U << hit.random % 8;
    if (hit.action == Action::ecn) wire::mark_congestion(bytes);
    std::string comment;
    best_effort([&] { comment = "fault: " + hit.rule; });
    record(journey, comment);

    auto& waiting = to_overtake_[journey.target.has_value()];
    switch (hit.action) {
    case Action::qp_error:
    case Action::flap: best_effort([&] { nic_.apply_fault(hit); }); [[fallthrough]];
    case Action::drop: return free_frame(journey.frame);
    case Action::delay: hold(journey, now + hit.time); return;
    case Action::reorder:
        if (waiting) break;
        waiting = hold(journey, now + hit.time);
        return;
    case Action::duplicate:
        if (rte_mbuf* twin = nic_.pool.copy(bytes)) {
            record({twin, journey.target}, comment);
            go_on_({twin, journey.target});
        }
        break;
    default: break;
    }
    overtake(journey);
}

void Impairments::queue_in_switch(rte_mbuf* frame, Time now) {
    const auto passage = nic_.port.admit(now, frame->data_len);
    if (!passage) {
        ++counters_[Counter::rx_drop_switch_queue];
        record({frame}, "dropped: the switch's queue is full");
        return free_frame(frame);
    }
    if (passage->congested) {
        if (!make_writable(frame)) return;
        wire::mark_congestion(bytes_of(frame));
    }
    hold({.frame = frame, .past_switch = true}, passage->release);
}

void Impairments::release_due(Time now) {
    while (next_release() <= now) release(held_.begin());
}

void Impairments::record(const Journey& journey, std::string_view comment) const {
    using enum Capture::Direction;
    if (!nic_.capture.is_on()) return;
    nic_.record(journey.target ? outbound : inbound, bytes_of(journey.frame), comment);
    is_from_outside(journey.frame) = false;
}

std::optional<Impairments::HeldFrames::iterator> Impairments::hold(const Journey& journey,
                                                                   Time until) {
    HeldFrames::iterator held;
    if (held_.size() < kMostHeld && best_effort([&] { held = held_.emplace(until, journey); }))
        return held;
    ++counters_[journey.target ? Counter::tx_drop_overload : Counter::rx_drop_overload];
    free_frame(journey.frame);
    return std::nullopt;
}

void Impairments::release(HeldFrames::iterator held) {
    const Journey journey = held->second;
    if (auto& waiting = to_overtake_[journey.target.has_value()]; waiting == held) waiting.reset();
    held_.erase(held);
    go_on_(journey);
}

void Impairments::overtake(const Journey& journey) {
    go_on_(journey);
    if (const auto waiting = to_overtake_[journey.target.has_value()]) release(*waiting);
}

// The switch gives one flooded frame to several devices.
bool Impairments::make_writable(rte_mbuf*& frame) {
    if (rte_mbuf_refcnt_read(frame) == 1) return true;
    free_frame(std::exchange(frame, nic_.pool.copy(bytes_of(frame))));
    if (!frame) ++counters_[Counter::rx_drop_overload];
    return frame != nullptr;
}

}  // namespace uroce::worker
