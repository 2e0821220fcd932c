// A frame's way from the port to its QP.
#include <netinet/in.h>

#include <algorithm>
#include <utility>

#include "base/best_effort.hpp"
#include "base/error.hpp"
#include "wire/icrc.hpp"
#include "worker/device_queue.hpp"
#include "worker/drops.hpp"
#include "worker/mbuf.hpp"
#include "worker/worker.hpp"

namespace uroce::worker {
namespace {

using transport::Counter;

Counter counter_of(addressing::Verdict verdict) {
    if (verdict == addressing::Verdict::other_mac) return Counter::rx_drop_other_mac;
    if (verdict == addressing::Verdict::other_vlan) return Counter::rx_drop_other_vlan;
    return Counter::rx_drop_unknown_gid;
}

// ARP, ICMP, IGMP, ICMPv6, and the hop-by-hop header of MLD.
bool is_for_addressing(wire::Bytes frame) {
    wire::Ethernet ethernet;
    wire::EtherType type{};
    const wire::Bytes ip = frame.subspan(wire::parse_ethernet(frame, ethernet, type));
    if (type == wire::EtherType::arp) return true;
    if (ip.size() < wire::kIpv4Size) return false;
    if (type == wire::EtherType::ipv4) return ip[9] == IPPROTO_ICMP || ip[9] == IPPROTO_IGMP;
    return type == wire::EtherType::ipv6 && (ip[6] == IPPROTO_ICMPV6 || ip[6] == IPPROTO_HOPOPTS);
}

}  // namespace

void DeviceQueue::receive() {
    const size_t taken = nic_.queues.size() > 1 ? inbox_.pop({received_.data(), kBurst}) : 0;
    for (rte_mbuf* frame : std::span(received_).first(taken))
        if (dispatch(frame, Source::other_worker) != Outcome::given_away)
            received_[received_count_++] = frame;
    has_worked_ |= receive_arrived(taken) > 0;
}

size_t DeviceQueue::receive_arrived(size_t taken) {
    for (; taken < kMostReceived && arrived_.size() > 0; ++taken) {
        constexpr size_t kLookahead = 4;
        if (arrived_.size() > kLookahead) __builtin_prefetch(bytes_of(arrived_[kLookahead]).data());
        rte_mbuf* frame = arrived_[0];
        const size_t size = frame->data_len;
        const bool is_checked = lookahead_.oldest_has_good_icrc([this] { worker_.await_helper(); });
        const Outcome outcome =
            dispatch(frame, is_checked ? Source::port_with_icrc_checked : Source::port);
        if (outcome == Outcome::blocked) break;
        if (outcome == Outcome::finished) received_[received_count_++] = frame;
        arrived_.pop(1);
        bytes_arrived_ -= size;
        lookahead_.note_oldest_taken();
    }
    return taken;
}

void DeviceQueue::read_port() {
    if (!port_queue_ || arrived_.size() >= 2 * kBurst) return;
    std::array<rte_mbuf*, kMostReceived> frames;
    const auto burst = std::span(frames).first(nic_.port.receive(*port_queue_, frames));
    taken_over(burst);
    for (rte_mbuf* frame : burst) {
        if (!port_is_internal_) {
            is_from_outside(frame) = true;
        } else if (nic_.capture.is_on()) {
            best_effort([&] { nic_.capture.record_from_switch(nic_.index, bytes_of(frame)); });
        }
        if (!nic_.plugged_in.load(std::memory_order_relaxed)) {
            discard(Counter::rx_drop_link_down, frame);
        } else if (nic_.faults.watches_frames()) {
            using enum fault::Passage;
            impairments_.apply_rules({frame}, port_is_internal_ ? arriving_within : arriving,
                                     engine_.environment().now);
        } else {
            arrive(frame);
        }
    }
}

void DeviceQueue::arrive(rte_mbuf* frame) {
    if (port_has_rate_) return impairments_.queue_in_switch(frame, engine_.environment().now);
    enqueue(frame);
}

void DeviceQueue::enqueue(rte_mbuf* frame) {
    if (!arrived_.push(frame)) return discard(Counter::rx_drop_overload, frame);
    bytes_arrived_ += frame->data_len;
}

DeviceQueue::Outcome DeviceQueue::dispatch(rte_mbuf* frame, Source source) {
    wire::Packet& packet = packet_;
    const wire::Parsed parsed = wire::parse(bytes_of(frame), packet);
    if (parsed == wire::Parsed::other_protocol) return dispatch_other(frame);
    if (parsed == wire::Parsed::malformed) return drop(Counter::rx_drop_malformed, frame);
    const addressing::Match match = filter_->match(packet.envelope);
    if (!match) return drop(counter_of(match.verdict), frame);
    if (packet.envelope.ethernet.destination.is_group())
        return dispatch_multicast(frame, packet, match.gid_index, source);

    const wire::Qpn qpn = packet.headers.destination_qp;
    transport::Qp* qp = nic_.tables.qps.find(value(qpn));
    if (qp && qp->engine != worker_.index)
        return hand_over(qp->engine, &DeviceQueue::inbox_, frame) ? Outcome::given_away
                                                                  : Outcome::blocked;
    if (!check_icrc_and_count(frame, packet, source)) return Outcome::finished;
    if (!qp)
        return qpn == wire::Qpn::gsi ? to_control(nic_.management_datagrams, frame)
                                     : drop(Counter::rx_drop_unknown_qp, frame);

    if (nic_.capture.is_on()) {
        deliver_and_record(*qp, frame, packet, match.gid_index);
    } else {
        deliver(*qp, packet, match.gid_index);
    }
    return Outcome::finished;
}

DeviceQueue::Outcome DeviceQueue::dispatch_other(rte_mbuf* frame) {
    if (is_for_addressing(bytes_of(frame))) return to_control(nic_.other_frames, frame);
    return drop(Counter::rx_drop_other_protocol, frame);
}

// The first worker to see the frame passes it to the others that have members.
DeviceQueue::Outcome DeviceQueue::dispatch_multicast(rte_mbuf* frame, const wire::Packet& packet,
                                                     uint8_t gid_index, Source source) {
    const auto group = groups_.find(packet.envelope.destination);
    if (group == groups_.end()) return drop(Counter::rx_drop_unknown_gid, frame);
    if (packet.headers.destination_qp != wire::Qpn::multicast)
        return drop(Counter::rx_drop_unknown_qp, frame);
    const bool handed_over = source == Source::other_worker;
    if (!handed_over && !check_icrc_and_count(frame, packet, source)) return Outcome::finished;
    record_arrival(frame, "");

    uint32_t served = handed_over ? UINT32_MAX : 0;
    for (transport::Qp* qp : *group->second) {
        if (qp->engine == worker_.index) {
            deliver(*qp, packet, gid_index);
        } else if (!(std::exchange(served, served | 1U << qp->engine) >> qp->engine & 1)) {
            rte_mbuf* copy = nic_.pool.copy(bytes_of(frame));
            if (copy && !hand_over(qp->engine, &DeviceQueue::inbox_, copy))
                discard(Counter::rx_drop_overload, copy);
        }
    }
    return Outcome::finished;
}

DeviceQueue::Outcome DeviceQueue::to_control(FrameRing& ring, rte_mbuf* frame) {
    record_arrival(frame, "");
    // A frame that the switch flooded stays on this worker, which owns its reference count.
    rte_mbuf* copy = nic_.pool.copy(bytes_of(frame));
    if (!copy) return drop(Counter::rx_drop_overload, frame);
    if (!ring.push(copy)) discard(Counter::rx_drop_overload, copy);
    control_to_wake_ = true;
    return Outcome::finished;
}

bool DeviceQueue::hand_over(unsigned worker, FrameRing DeviceQueue::* ring, rte_mbuf* frame) {
    workers_to_wake_ |= 1U << worker;
    return (nic_.queues[worker]->*ring).push(frame);
}

bool DeviceQueue::check_icrc_and_count(rte_mbuf* frame, const wire::Packet& packet, Source source) {
    if (source != Source::port_with_icrc_checked && !wire::icrc_is_valid(packet)) {
        if (!nic_.accepts_bad_icrc) {
            drop(Counter::rx_drop_icrc, frame);
            return false;
        }
        ++counters()[Counter::rx_bad_icrc_accepted];
    }
    ++counters()[Counter::rcvd_pkts];
    counters()[Counter::rcvd_bytes] += frame->data_len;
    return true;
}

void DeviceQueue::deliver(transport::Qp& qp, const wire::Packet& packet, uint8_t gid_index) {
    if (!engine_.can_receive()) finish_copies();
    engine_.receive(qp, packet, gid_index);
}

// The counters that the packet moves say what the QP made of it.
void DeviceQueue::deliver_and_record(transport::Qp& qp, rte_mbuf* frame, const wire::Packet& packet,
                                     uint8_t gid_index) {
    const transport::Counters before = counters();
    deliver(qp, packet, gid_index);
    std::string comment;
    for (size_t i = 0; i < before.values.size(); ++i) {
        const std::string_view name = transport::kCounterNames[i];
        if (counters().values[i] != before.values[i] &&
            (name.starts_with("rx_drop_") || name.starts_with("out_of_")))
            best_effort([&] { comment = fmt::format("dropped by QP {}: {}", qp.number, name); });
    }
    record_arrival(frame, comment);
}

// A frame from within the daemon was recorded as it left, and appears again only with a comment.
void DeviceQueue::record_arrival(rte_mbuf* frame, std::string_view comment) {
    if (nic_.capture.is_on() && (is_from_outside(frame) || !comment.empty()))
        nic_.record(Capture::Direction::inbound, bytes_of(frame), comment);
}

DeviceQueue::Outcome DeviceQueue::drop(Counter reason, rte_mbuf* frame) {
    ++counters()[reason];
    // Other hosts' traffic is nobody's mistake.
    const bool routine = reason == Counter::rx_drop_other_protocol ||
                         (reason == Counter::rx_drop_other_mac && port_is_internal_);
    const bool explained = !routine && explanations_.admit(engine_.environment().now);
    const bool recorded = nic_.capture.is_on() && (!routine || is_from_outside(frame));
    if (!explained && !recorded) return Outcome::finished;

    best_effort([&] {
        std::string text = describe_drop(reason, bytes_of(frame));
        if (recorded) record_arrival(frame, text);
        if (explained) nic_.explain_drop(std::move(text));
    });
    return Outcome::finished;
}

}  // namespace uroce::worker
