#include "transport/engine.hpp"

#include <algorithm>
#include <utility>

namespace uroce::transport {

Engine::Engine(const DeviceTables& tables, unsigned worker) : env_(tables, worker) {
    env_.pending_receives.reserve(kMostPendingReceives);
}

void Engine::receive(Qp& qp, const wire::Packet& packet, uint8_t gid_index) {
    if (!env_.dma.has_room() || env_.pending_receives.size() == kMostPendingReceives) commit();
    touch(qp);
    qp.receive(packet, gid_index);
}

void Engine::ring(Qp& qp) {
    qp.notify_of_unpolled();
    make_ready(qp);
}

void Engine::commit() {
    if (!touched_) return;
    env_.dma.flush();
    env_.pending_receives.clear();
    for (Qp* qp = touched_; qp; qp = qp->next_touched_) qp->settle();
    env_.completions.publish();

    while (touched_) {
        Qp& qp = *std::exchange(touched_, touched_->next_touched_);
        qp.touched_ = false;
        // Ahead of all other traffic: having seen its completion, the program may destroy the QP.
        qp.responder_.acknowledge();
        schedule_timer(qp);
        // Unless watched, an idle QP has asked for a doorbell already.
        const bool flushing = qp.state() == IBV_QPS_ERR || qp.state() == IBV_QPS_SQE;
        if (qp.has_work() || (flushing && !qp.request_doorbell())) make_ready(qp);
    }
}

void Engine::draft(size_t budget) {
    send_owed_acknowledgements();
    expire_timers();
    for (Qp* qp : std::span(watched_).first(watched_count_))
        if (!qp->ready_ && qp->has_requests()) make_ready(*qp);

    // A QP that sends nothing still uses up a turn, so that this ends.
    const size_t end = env_.frames.size() + budget;
    for (size_t turns = budget; turns > 0 && first_ready_; --turns) {
        const size_t bytes = env_.frames.payload_bytes();
        if (env_.frames.size() >= end || bytes >= kMostBytesDrafted || !env_.can_send()) break;
        Qp& qp = *first_ready_;
        unlink_ready(qp);
        touch(qp);
        const size_t fitting = (kMostBytesDrafted - bytes - 1) / wire::Mtu::kLargest + 1;
        if (qp.transmit(std::min({size_t{kQuantum}, end - env_.frames.size(), fitting}))) {
            make_ready(qp);
        } else {
            watch(qp);
        }
    }
}

void Engine::seal() {
    commit();
    env_.must_gather_first = false;
    env_.frames.seal();
}

bool Engine::ship(Shipment& shipment) {
    if (env_.frames.payload_bytes() < kLeastBytesShipped || env_.must_gather_first) return false;
    shipment.frames.take_from(env_.frames);
    shipment.dma_.take_from(env_.dma);
    shipment.senders_.clear();
    for (Qp* qp = touched_; qp; qp = qp->next_touched_) shipment.senders_.push_back(qp);
    return true;
}

void Engine::land(Shipment& shipment) {
    // A flushed request's buffer is the program's again, and may have changed under the copy.
    for (Qp* qp : shipment.senders_)
        if (qp->state() == IBV_QPS_ERR) shipment.frames.withdraw(&qp->requester_);
    if (shipment.dma_.empty()) return;

    env_.gathering = &shipment.frames;
    shipment.dma_.flush();
    env_.gathering = &env_.frames;
    shipment.frames.seal();
    for (Qp* qp : shipment.senders_) touch(*qp);
    commit();
}

bool Engine::has_backlog() {
    return std::ranges::any_of(std::span(watched_).first(watched_count_),
                               [](Qp* qp) { return qp->requester_.queue().has_new(); });
}

void Engine::stop_watching() {
    for (Qp* qp : std::span(watched_).first(watched_count_)) unwatch(*qp);
    watched_count_ = 0;
}

void Engine::modify(Qp& qp, const Modification& change) {
    qp.modify(change);
    touch(qp);
    commit();
}

void Engine::remove(Qp& qp) {
    qp.responder_.silence();
    if (qp.idle_timer_.empty()) qp.idle_timer_ = timers_.extract(qp.timer_);
    if (qp.watched_) *std::ranges::find(watched_, &qp) = watched_[--watched_count_];
    if (qp.ready_) unlink_ready(qp);
}

void Engine::touch(Qp& qp) {
    if (!std::exchange(qp.touched_, true)) qp.next_touched_ = std::exchange(touched_, &qp);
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

void Engine::watch(Qp& qp) {
    if (std::exchange(qp.watched_, true)) return;
    if (watched_count_ < kMostWatched) {
        watched_[watched_count_++] = &qp;
    } else {
        unwatch(*std::exchange(watched_[next_evicted_++ % kMostWatched], &qp));
    }
}

void Engine::unwatch(Qp& qp) {
    qp.watched_ = false;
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

void Engine::send_owed_acknowledgements() {
    for (auto& owed = env_.owed_acknowledgements; !owed.empty() && env_.can_send(); owed.pop_back())
        env_.frames.add(owed.back().path, owed.back().headers, 0, this);
}

void Engine::expire_timers() {
    while (next_deadline() <= env_.now) {
        Qp& qp = *timers_.begin()->second;
        qp.idle_timer_ = timers_.extract(timers_.begin());
        if (qp.requester_.deadline() <= env_.now) qp.requester_.on_deadline();
        if (qp.has_work()) make_ready(qp);
        touch(qp);
    }
}

}  // namespace uroce::transport
