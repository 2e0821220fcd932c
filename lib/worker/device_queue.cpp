#include "worker/device_queue.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "worker/mbuf.hpp"
#include "worker/worker.hpp"

namespace uroce::worker {

using addressing::NextHop;
using transport::Counter;

DeviceQueue::DeviceQueue(Nic& nic, Worker& worker)
    : nic_(nic),
      worker_(worker),
      queue_(worker.index < nic.port.queues() ? std::optional(worker.index) : std::nullopt),
      port_is_internal_(nic.port.is_internal()),
      port_has_rate_(nic.port.has_rate()),
      engine_(nic.tables, worker.index),
      impairments_(nic, counters(), [this](const Impairments::Journey& journey) {
          if (journey.target) return route(journey.frame, *journey.target);
          journey.past_switch ? enqueue(journey.frame) : arrive(journey.frame);
      }) {
    engine_.frames().set_lender([this] { lend_more(); });
}

DeviceQueue::~DeviceQueue() { free_frames(std::span(buffers_).first(lent_)); }

bool DeviceQueue::turn(Time now, std::optional<unsigned> runner) {
    if (was_busy_) busy_time_ += now - engine_.environment().now;
    engine_.set_time(now);
    if (impairments_.next_release() <= now) impairments_.release_due(now);
    const bool received = receive();
    was_busy_ = transmit(runner) || received;

    for (; workers_to_wake_; workers_to_wake_ &= workers_to_wake_ - 1)
        nic_.queues[std::countr_zero(workers_to_wake_)]->worker_.wake();
    if (std::exchange(control_to_wake_, false)) nic_.wake_control();
    return was_busy_;
}

void DeviceQueue::ring(uint32_t qp_index) {
    transport::Qp* qp = nic_.tables.qps.at_index(qp_index);
    if (qp && qp->worker == worker_.index) engine_.ring(*qp);
}

bool DeviceQueue::has_work() {
    return engine_.has_ready() || engine_.frames().size() > 0 || arrived_.size() > 0 ||
           leaving_.size() > 0 || !inbox_.empty() || !outbox_.empty();
}

void DeviceQueue::set_members(const wire::Gid& group, GroupMembers members) {
    if (members) {
        groups_[group] = std::move(members);
    } else {
        groups_.erase(group);
    }
}

void DeviceQueue::send(wire::Bytes frame, uint64_t target) {
    engine_.set_time(Clock::now());
    if (rte_mbuf* copy = nic_.pool.copy(frame)) return emit(copy, target);
    ++counters()[Counter::tx_drop_overload];
}

bool DeviceQueue::transmit(std::optional<unsigned> runner) {
    // Acknowledgements go regardless, so that a backlog can always drain.
    engine_.draft(arrived_.size() + leaving_.size() < kBurst ? kMostSent : 0);
    transport::FrameBatch& batch = engine_.frames();
    const size_t count = batch.size();
    if (!runner || !port_is_internal_ || !ship(cargo_[*runner])) engine_.seal();
    // Frames leave in the order of their drafting.
    if (batch.size() > 0 && std::ranges::none_of(cargo_, &Cargo::under_way)) {
        const size_t spent = batch.size();
        emit_batch(batch, buffers_);
        forget_buffers(spent);
    }

    const size_t backlog = leaving_.size();
    write_port();
    return count > 0 || leaving_.size() != backlog;
}

bool DeviceQueue::ship(Cargo& cargo) {
    const size_t count = engine_.frames().size();
    cargo.under_way = engine_.ship(cargo.shipment);
    if (!cargo.under_way) return false;
    std::copy_n(buffers_.begin(), count, cargo.buffers.begin());
    forget_buffers(count);
    engine_.commit();
    return true;
}

void DeviceQueue::fill(unsigned runner) {
    if (is_shipping(runner)) cargo_[runner].shipment.fill();
}

void DeviceQueue::land(unsigned runner) {
    Cargo& cargo = cargo_[runner];
    if (!std::exchange(cargo.under_way, false)) return;
    engine_.land(cargo.shipment);
    emit_batch(cargo.shipment.frames, cargo.buffers);
    write_port();
}

void DeviceQueue::emit_batch(transport::FrameBatch& batch, const Buffers& buffers) {
    for (size_t i = 0; i < batch.size(); ++i) {
        const transport::FrameBatch::Frame& drafted = batch.frames()[i];
        rte_mbuf* frame = buffers[i];
        frame->pkt_len = frame->data_len = drafted.outgoing.frame.size();
        is_from_outside(frame) = false;
        if (drafted.withdrawn) {
            free_frame(frame);
        } else {
            emit(frame, drafted.target);
        }
    }
    batch.clear();
    if (nic_.capture.is_on()) nic_.capture.flush();
}

// While the pool is empty the engine has nowhere to build, and waits.
void DeviceQueue::lend_more() {
    const size_t count = std::min(kLentAtOnce, buffers_.size() - lent_);
    if (count == 0) return;
    if (!nic_.pool.allocate({&buffers_[lent_], count})) {
        ++counters()[Counter::tx_waits_for_buffers];
        return;
    }
    for (size_t i = lent_; i < lent_ + count; ++i)
        engine_.frames().lend(i, bytes_of(buffers_[i]).data());
    engine_.frames().set_limit(lent_ += count);
}

void DeviceQueue::forget_buffers(size_t spent) {
    lent_ -= spent;
    for (size_t i = 0; i < lent_; ++i)
        engine_.frames().lend(i, bytes_of(buffers_[i] = buffers_[spent + i]).data());
    engine_.frames().set_limit(lent_);
}

void DeviceQueue::emit(rte_mbuf* frame, uint64_t target) {
    if (!nic_.plugged_in.load(std::memory_order_relaxed))
        return discard(Counter::tx_drop_link_down, frame);
    if (target == 0) return discard(Counter::tx_drop_no_neighbor, frame);
    ++counters()[Counter::sent_pkts];
    counters()[Counter::sent_bytes] += frame->data_len;

    if (nic_.faults.watches_frames())
        return impairments_.apply_rules({frame, target}, fault::Passage::leaving,
                                        engine_.environment().now);
    if (nic_.capture.is_on()) nic_.record(Capture::Direction::outbound, bytes_of(frame), "");
    route(frame, target);
}

void DeviceQueue::route(rte_mbuf* frame, uint64_t target) {
    if (!(target & NextHop::kPort)) return arrive(frame);
    if (target & NextHop::kLoopback)
        if (rte_mbuf* copy = nic_.pool.copy(bytes_of(frame))) arrive(copy);
    if (!leaving_.push(frame)) discard(Counter::tx_drop_overload, frame);
}

void DeviceQueue::write_port() {
    if (!queue_) {
        const unsigned sender = worker_.index % nic_.port.queues();
        while (leaving_.size() > 0 && hand_over(sender, &DeviceQueue::outbox_, leaving_.front()[0]))
            leaving_.pop(1);
        return;
    }
    if (nic_.queues.size() > 1 && leaving_.size() < kBurst) {
        std::array<rte_mbuf*, kBurst> frames;
        for (rte_mbuf* frame : std::span(frames).first(outbox_.pop(frames))) leaving_.push(frame);
    }
    if (leaving_.size() > 0) leaving_.pop(nic_.port.transmit(*queue_, leaving_.front()));
}

void DeviceQueue::discard(Counter reason, rte_mbuf* frame) {
    drop(reason, frame);
    free_frame(frame);
}

}  // namespace uroce::worker
