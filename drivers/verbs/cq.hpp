// The consuming side of a completion queue.
#pragma once

#include <uroce/dv.h>

#include <cstring>
#include <set>

#include "verbs/objects.hpp"
#include "verbs/waiting.hpp"

namespace uroce::verbs {

struct Cq : ibv_cq_ex {
    using Base = ibv_cq_ex;

    // One worker's ring.
    struct Feed {
        abi::Ring ring;
        uint32_t produced = 0;  // as last seen
        uint32_t consumed = 0;

        abi::Cqe& at(uint32_t index) const {
            return *reinterpret_cast<abi::Cqe*>(ring.slot(index));
        }
    };

    ibv_cq* verbs() { return ibv_cq_ex_to_cq(this); }
    void adopt(const abi::CreateCq::Reply& reply);

    // With the lock held. The entry stays valid until release(), and current_id is its wr_id.
    const abi::Cqe* next() {
        for (unsigned tried = 0; tried < feed_count; ++tried) {
            Feed& feed = feeds[turn];
            if (feed.consumed == feed.produced) {
                feed.produced = feed.ring.header().produced.load(std::memory_order_acquire);
                feed.ring.prefetch_first(feed.consumed, feed.produced);
            }
            if (++turn == feed_count) turn = 0;
            if (feed.consumed == feed.produced) continue;
            unreleased = true;
            feed.ring.prefetch_to_read(feed.consumed + 1, feed.produced);
            return &accept(feed.at(feed.consumed++));
        }
        return owner->is_dead() ? next_flushed() : nullptr;
    }
    void release() {
        if (!unreleased) return;
        unreleased = false;
        Waiting::of_this_thread().note_progress();
        for (const Feed& feed : std::span(feeds).first(feed_count))
            feed.ring.header().consumed.store(feed.consumed, std::memory_order_release);
    }
    int poll(int count, ibv_wc* completions, urocedv_wc_info* arrivals);
    // Without the lock, after a poll that found nothing.
    // True if it waited, and the caller must look again: a program that takes a stale "empty" for
    // the truth may go on to a disconnect event, and destroy the QP with its last completions.
    bool idle() const { return owner->wait_after_empty_poll(this); }

    // Takes the lock, and removes a QP's entries.
    void discard(uint32_t qpn);
    Context* owner = nullptr;
    QueueLock lock;
    unsigned feed_count = 0;
    unsigned turn = 0;
    bool unreleased = false;
    const abi::Cqe* current = nullptr;  // of the extended interface
    uint64_t current_id = 0;
    abi::CqHeader* header = nullptr;
    std::array<Feed, abi::kMaxWorkers> feeds;
    std::set<Qp*> qps;

private:
    int take(int count, ibv_wc* completions, urocedv_wc_info* arrivals);
    const abi::Cqe& accept(abi::Cqe& entry) {
        Qp* qp = reinterpret_cast<Qp*>(entry.qp_cookie);
        current_id = entry.wr_id;
        if (entry.flags & abi::kCqeSend) {
            current_id = qp->wr_ids[entry.wr_id & (qp->sends.capacity() - 1)];
            qp->sends_freed.store(entry.wr_id + 1, std::memory_order_release);
        } else {
            if (entry.flags & abi::kCqeCarriesPayload) owner->scatter(entry);
            if (qp) qp->receives.freed.store(qp->receives.freed + 1, std::memory_order_release);
        }
        return entry;
    }
    const abi::Cqe* next_flushed();

    abi::Cqe flushed_{};
};

uint8_t service_level(const abi::Cqe& entry);
void read_arrival(const abi::Cqe& entry, urocedv_wc_info& info);
void add_extended_ops(Cq& cq);

}  // namespace uroce::verbs
