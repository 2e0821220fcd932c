// The consuming side of a completion queue.
#pragma once

#include <uroce/dv.h>

#include <cstring>
#include <set>

#include "verbs/objects.hpp"
#include "verbs/waiting.hpp"

namespace uroce::verbs {

struct CompletionChannel : ibv_comp_channel {
    using Base = ibv_comp_channel;
    abi::Handle handle = 0;
    Fd descriptor;
};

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
    bool idle() const;

    // Takes the lock, and removes a QP's entries.
    void discard(uint32_t qpn);
    // Takes the lock, and visits the entries that have yet to be polled.
    template <class Visit>
    void for_each_waiting(Visit visit) {
        const std::scoped_lock guard(lock);
        for (const Feed& feed : std::span(feeds).first(feed_count))
            for (uint32_t index = feed.consumed, end = feed.ring.header().produced; index != end;)
                visit(feed.at(index++));
    }
    static void deliver_payload(abi::Cqe& entry) {
        if (!(entry.flags & abi::kCqeCarriesPayload)) return;
        std::memcpy(reinterpret_cast<void*>(entry.payload_address), entry.payload, entry.byte_len);
    }

    Context* owner = nullptr;
    SpinLock lock;
    unsigned feed_count = 0;
    unsigned turn = 0;
    bool unreleased = false;
    const abi::Cqe* current = nullptr;  // of the extended interface
    uint64_t current_id = 0;
    abi::CqHeader* header = nullptr;
    std::array<Feed, abi::kMaxWorkers> feeds;
    std::set<Qp*> qps;
    bool had_last_event = false;
    // From a fork until the child uses it. The parent may poll it or destroy it meanwhile.
    mutable std::atomic<bool> is_parents = false;

private:
    int take(int count, ibv_wc* completions, urocedv_wc_info* arrivals);
    const abi::Cqe& accept(abi::Cqe& entry) {
        Qp* qp = reinterpret_cast<Qp*>(entry.qp_cookie);
        current_id = entry.wr_id;
        if (entry.flags & abi::kCqeSend) {
            current_id = qp->wr_ids[entry.wr_id & (qp->sends.capacity() - 1)];
            qp->sends_freed.store(entry.wr_id + 1, std::memory_order_release);
        } else {
            deliver_payload(entry);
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

// Completions that have yet to be polled may owe the program's memory their bytes. This pays them
// now, apart from those within the range, whose memory has gone.
void settle_payloads(Context& context, uint64_t gone_from = 0, uint64_t gone_to = 0);

}  // namespace uroce::verbs
