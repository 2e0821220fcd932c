#include "transport/engine.hpp"

#include <algorithm>
#include <utility>

namespace uroce::transport {

Engine::Engine(const DeviceTables& tables, unsigned index, BuiltFrames::Allocate allocate)
    : env_(tables, index, std::move(allocate)) {
    env_.pending_receives.reserve(kMostPendingReceives);
}

void Engine::receive(Qp& qp, const wire::Packet& packet, uint8_t gid_index) {
    mark_active(qp);
    qp.receive(packet, gid_index);
}

void Engine::on_doorbell(Qp& qp) {
    qp.notify_of_unpolled();
    make_ready(qp);
}

void Engine::on_copies_done() {
    if (!active_) return;
    env_.dma_grace.note_copies_done();
    env_.dma_reads.report_failures();
    env_.dma_writes.report_failures();
    env_.pending_receives.clear();
    for (Qp* qp = active_; qp; qp = qp->next_active_) qp->on_copies_done();
    env_.completions.publish();

    while (active_) {
        Qp& qp = *std::exchange(active_, active_->next_active_);
        qp.active_ = false;
        // Ahead of all other traffic: having seen its completion, the program may destroy the QP.
        qp.responder_.send_acknowledgement();
        schedule_timer(qp);
        // Unless it is polled, an idle QP has asked for a doorbell already.
        const bool flushing = qp.state() == IBV_QPS_ERR || qp.state() == IBV_QPS_SQE;
        if (qp.has_work() || (flushing && !qp.request_doorbell())) make_ready(qp);
    }
}

void Engine::transmit(size_t budget) {
    send_owed_responses();
    expire_timers();
    for (Qp* qp : std::span(polled_).first(polled_count_))
        if (!qp->ready_ && qp->has_requests()) make_ready(*qp);

    // A QP that sends nothing still uses up a turn, so that this ends.
    const size_t end = env_.frames.size() + budget;
    for (size_t turns = budget; turns > 0 && first_ready_; --turns) {
        const size_t bytes = env_.frames.payload_bytes();
        if (env_.frames.size() >= end || bytes >= kMostPayloadBytes || !env_.can_send()) break;
        Qp& qp = *first_ready_;
        unlink_ready(qp);
        mark_active(qp);
        const size_t fitting = (kMostPayloadBytes - bytes - 1) / wire::Mtu::kLargest + 1;
        if (qp.transmit(std::min({size_t{kQuantum}, end - env_.frames.size(), fitting}))) {
            make_ready(qp);
        } else {
            start_polling(qp);
        }
    }
}

bool Engine::has_backlog() {
    return std::ranges::any_of(std::span(polled_).first(polled_count_),
                               [](Qp* qp) { return qp->requester_.queue().has_new(); });
}

void Engine::request_doorbells() {
    for (Qp* qp : std::span(polled_).first(polled_count_)) stop_polling(*qp);
    polled_count_ = 0;
}

void Engine::modify(Qp& qp, const Modification& change) {
    qp.modify(change);
    mark_active(qp);
    on_copies_done();
}

void Engine::remove(Qp& qp) {
    qp.responder_.stop();
    if (qp.idle_timer_.empty()) qp.idle_timer_ = timers_.extract(qp.timer_);
    if (qp.polled_) *std::ranges::find(polled_, &qp) = polled_[--polled_count_];
    if (qp.ready_) unlink_ready(qp);
}

void Engine::mark_active(Qp& qp) {
    if (!active_) env_.dma_grace.note_copies_asked();
    if (!std::exchange(qp.active_, true)) qp.next_active_ = std::exchange(active_, &qp);
}

void Engine::make_ready(Qp& qp) {
    if (std::exchange(qp.ready_, true)) return;
    qp.next_ready_ = nullptr;
    qp.previous_ready_ = last_ready_;
    (last_ready_ ? last_ready_->next_ready_ : first_ready_) = &qp;
    last_ready_ = &qp;
}

void Engine::unlink_ready(Qp& qp) {
    qp.ready_ = false;
    (qp.previous_ready_ ? qp.previous_ready_->next_ready_ : first_ready_) = qp.next_ready_;
    (qp.next_ready_ ? qp.next_ready_->previous_ready_ : last_ready_) = qp.previous_ready_;
}

void Engine::start_polling(Qp& qp) {
    if (std::exchange(qp.polled_, true)) return;
    if (polled_count_ < kMostPolled) {
        polled_[polled_count_++] = &qp;
    } else {
        stop_polling(*std::exchange(polled_[next_evicted_++ % kMostPolled], &qp));
    }
}

void Engine::stop_polling(Qp& qp) {
    qp.polled_ = false;
    if (!qp.request_doorbell()) make_ready(qp);
}

void Engine::schedule_timer(Qp& qp) {
    const Time deadline = qp.deadline();
    if (deadline == kNever) return;
    if (qp.idle_timer_.empty()) {
        if (qp.timer_->first <= deadline) return;
        qp.idle_timer_ = timers_.extract(qp.timer_);
    }
    qp.idle_timer_.key() = deadline;
    qp.timer_ = timers_.insert(std::move(qp.idle_timer_));
}

void Engine::send_owed_responses() {
    for (auto& owed = env_.owed_responses; !owed.empty() && env_.can_send(); owed.pop_front()) {
        const auto& [path, headers] = owed.front();
        env_.frames.add(path.header, *path.next_hop, headers, 0, this);
    }
}

void Engine::expire_timers() {
    while (next_deadline() <= env_.now) {
        Qp& qp = *timers_.begin()->second;
        qp.idle_timer_ = timers_.extract(timers_.begin());
        if (qp.requester_.deadline() <= env_.now) qp.requester_.on_deadline();
        if (qp.has_work()) make_ready(qp);
        mark_active(qp);
    }
}

}  // namespace uroce::transport
