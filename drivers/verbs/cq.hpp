// The consuming side of a completion queue.
#pragma once

#include <uroce/dv.h>

#include <cstring>
#include <set>
#include <vector>

#include "verbs/completion_ring.hpp"
#include "verbs/objects.hpp"
#include "verbs/waiting.hpp"

namespace uroce::verbs {

struct Cq : ibv_cq_ex {
    using Base = ibv_cq_ex;

    ibv_cq* verbs() { return ibv_cq_ex_to_cq(this); }
    void adopt(uint32_t asked, const abi::CreateCq::Reply& reply);
    void resize(uint32_t entries);
    void arm(bool solicited_only);

    // Consumes up to `count` entries, and calls visit(entry, wr_id) for each. Returns how many.
    template <class Visit>
    int take(int count, Visit visit) {
        const std::scoped_lock guard(lock_);
        int taken = 0;
        while (taken < count && take_next(visit)) ++taken;
        if (taken > 0) Waiting::of_this_thread().note_progress();
        return taken;
    }
    int poll(int count, ibv_wc* completions, urocedv_wc_info* arrivals);
    // After a poll that found nothing.
    // True if it waited, and the caller must look again: a program that takes a stale "empty" for
    // the truth may go on to a disconnect event, and destroy the QP with its last completions.
    bool idle() const { return owner->wait_after_empty_poll(this); }

    void attach(Qp& qp);
    // As on hardware, a QP that is reset or destroyed takes its unpolled completions with it.
    void reset(Qp& qp, const abi::ModifyQp::Reply& progress);
    void detach(Qp& qp, const abi::CompletionCounts& made);

    Acknowledgements acknowledgements() { return {mutex, cond, comp_events_completed}; }
    Acknowledgements async_acknowledgements() { return {mutex, cond, async_events_completed}; }

    Context* owner = nullptr;
    uint32_t events_handed_out = 0;
    uint32_t async_events_handed_out = 0;
    // Held from ibv_start_poll to ibv_end_poll, while the program's own code runs. So it guards
    // only the copy of the current entry, and no other verb takes it.
    QueueLock batch_lock;
    abi::Cqe current{};

private:
    template <class Visit>
    bool take_next(Visit& visit) {
        for (size_t tried = 0; tried < rings_.size(); ++tried) {
            CompletionRing<Qp>& ring = rings_[turn_];
            if (++turn_ == rings_.size()) turn_ = 0;
            if (!ring.peek()) continue;
            ring.pop(*owner, visit);
            return true;
        }
        const std::optional<abi::Cqe> flushed = owner->is_dead() ? next_flushed() : std::nullopt;
        if (flushed) visit(*flushed, flushed->wr_id);
        return flushed.has_value();
    }
    [[gnu::cold]] std::optional<abi::Cqe> next_flushed();
    void discard(Qp& qp, const abi::CompletionCounts& made);

    // Guards the rest, and is never held outside a verb.
    QueueLock lock_;
    std::vector<CompletionRing<Qp>> rings_;  // by worker
    size_t turn_ = 0;
    uint32_t asked_ = 0;
    abi::CqHeader* header_ = nullptr;
    // Once the daemon has gone, only those that may still have something to flush.
    std::set<Qp*> qps_;
};

uint8_t service_level(const abi::Cqe& entry);
void read_arrival(const abi::Cqe& entry, urocedv_wc_info& info);
void add_extended_ops(Cq& cq);

}  // namespace uroce::verbs
