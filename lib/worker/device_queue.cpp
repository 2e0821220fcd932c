#include "worker/device_queue.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "worker/mbuf.hpp"
#include "worker/worker.hpp"

namespace uroce::worker {

using addressing::NextHop;
using transport::Counter;

namespace {

// For writing. The longest headers end in the second cache line.
void prefetch_headers(const uint8_t* frame) {
    __builtin_prefetch(frame, 1);
    __builtin_prefetch(frame + abi::kCacheLine, 1);
}

}  // namespace

DeviceQueue::DeviceQueue(Nic& nic, Worker& worker)
    : nic_(nic),
      worker_(worker),
      port_queue_(worker.index < nic.port.queues() ? std::optional(worker.index) : std::nullopt),
      port_is_internal_(nic.port.is_internal()),
      port_has_rate_(nic.port.has_rate()),
      engine_(nic.tables, worker.index, [this](auto buffers) { return allocate(buffers); }),
      impairments_(nic, counters(), [this](const Impairments::Journey& journey) {
          if (journey.target) return route(journey.frame, *journey.target);
          journey.past_switch ? enqueue(journey.frame) : arrive(journey.frame);
      }) {}

DeviceQueue::~DeviceQueue() {
    for (const auto& frame : engine_.frames().frames())
        free_frame(static_cast<rte_mbuf*>(frame.handle));
    free_spares();
}

void DeviceQueue::free_spares() {
    for (const auto& spare : engine_.frames().take_spares())
        free_frame(static_cast<rte_mbuf*>(spare.handle));
}

void DeviceQueue::begin_turn(Time now) {
    if (std::exchange(has_worked_, false)) busy_time_ += now - engine_.environment().now;
    engine_.set_time(now);
    if (impairments_.next_release() <= now) impairments_.release_due(now);
}

bool DeviceQueue::end_turn() {
    for (; workers_to_wake_; workers_to_wake_ &= workers_to_wake_ - 1)
        nic_.queues[std::countr_zero(workers_to_wake_)]->worker_.wake();
    if (std::exchange(control_to_wake_, false)) nic_.wake_control();
    return has_worked_;
}

void DeviceQueue::on_doorbell(uint32_t qp_index) {
    transport::Qp* qp = nic_.tables.qps.at_index(qp_index);
    if (qp && qp->engine == worker_.index) engine_.on_doorbell(*qp);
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
    rte_mbuf* copy = nic_.pool.copy(frame);
    if (!copy) return void(++counters()[Counter::tx_drop_overload]);
    const bool had_none = arrived_.size() == 0;
    emit(copy, target);
    // A frame for this device's own control plane names no QP, so the worker need not wake for it.
    if (had_none && arrived_.size() == 1) {
        receive_arrived(0);
        complete();
        if (std::exchange(control_to_wake_, false)) nic_.wake_control();
    }
}

void DeviceQueue::build_frames(size_t most_waiting) {
    // ACKs go regardless, so that a backlog can always drain.
    engine_.transmit(arrived_.size() + leaving_.size() < most_waiting ? kMostBuilt : 0);
    frames_built_ = engine_.frames().size();
}

// While the pool is empty the engine has nowhere to build, and waits.
size_t DeviceQueue::allocate(std::span<transport::BuiltFrames::Buffer> buffers) {
    std::array<rte_mbuf*, transport::BuiltFrames::kMostSpares> frames;
    if (!nic_.pool.allocate(frames)) {
        ++counters()[Counter::tx_waits_for_buffers];
        return 0;
    }
    for (size_t i = 0; i < frames.size(); ++i) {
        buffers[i] = {bytes_of(frames[i]).data(), frames[i]};
        prefetch_headers(buffers[i].bytes);
    }
    return frames.size();
}

void DeviceQueue::gather_on_helper() {
    const auto frames = engine_.frames().frames().first(frames_built_);
    prefetch_from_other_core(frames);
    for (const auto& built : frames) prefetch_headers(built.outgoing.frame.data());
    gather();
}

void DeviceQueue::gather() {
    engine_.dma_reads().run();
    append_icrcs(frames_built_);
}

void DeviceQueue::append_icrcs(size_t end) {
    for (; icrcs_appended_ < end; ++icrcs_appended_)
        engine_.frames()[icrcs_appended_].outgoing.append_icrc(nic_.soft_roce_flush_icrc);
}

void DeviceQueue::finish_copies() {
    worker_.await_helper();
    gather();
    scatter();
    // Before any completion, since the program may then end and its capture be read.
    if (received_count_ > 0 && nic_.capture.is_on()) nic_.capture.flush();
    engine_.on_copies_done();
}

void DeviceQueue::complete() {
    if (!engine_.awaits_copies() && received_count_ == 0) return;
    finish_copies();
    // The pool gives out the newest first, so the next burst gets these very buffers, which are in
    // the cache of the core that will fill them.
    if (received_count_ > 2 * transport::BuiltFrames::kMostSpares) free_spares();
    free_frames({received_.data(), std::exchange(received_count_, 0)});
}

void DeviceQueue::send_frames() {
    transport::BuiltFrames& frames = engine_.frames();
    if (frames.size() == 0) return;
    append_icrcs(frames.size());
    for (const transport::BuiltFrames::Frame& built : frames.frames()) {
        auto* frame = static_cast<rte_mbuf*>(built.handle);
        frame->pkt_len = frame->data_len = built.outgoing.frame.size();
        is_from_outside(frame) = false;
        built.withdrawn ? free_frame(frame) : emit(frame, built.target);
    }
    frames.clear();
    frames_built_ = icrcs_appended_ = 0;
    has_worked_ = true;
    if (nic_.capture.is_on()) nic_.capture.flush();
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
    if (!port_queue_) {
        const unsigned sender = worker_.index % nic_.port.queues();
        while (leaving_.size() > 0 &&
               hand_over(sender, &DeviceQueue::outbox_, leaving_.front()[0])) {
            leaving_.pop(1);
            has_worked_ = true;
        }
        return;
    }
    if (nic_.queues.size() > 1 && leaving_.size() < kBurst) {
        std::array<rte_mbuf*, kBurst> frames;
        for (rte_mbuf* frame : std::span(frames).first(outbox_.pop(frames))) leaving_.push(frame);
    }
    if (leaving_.size() == 0) return;
    given_away(leaving_.front());
    const size_t sent = nic_.port.transmit(*port_queue_, leaving_.front());
    leaving_.pop(sent);
    has_worked_ |= sent > 0;
}

void DeviceQueue::discard(Counter reason, rte_mbuf* frame) {
    drop(reason, frame);
    free_frame(frame);
}

}  // namespace uroce::worker
