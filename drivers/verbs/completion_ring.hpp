// The consuming side of one worker's ring in a CQ.
#pragma once

#include <unordered_map>

#include "abi/rings.hpp"
#include "verbs/memcheck.hpp"

namespace uroce::verbs {

// `Qp` is what an entry's cookie points to. It has `sends` and `receives`, which are its rings,
// and `polled`, which are abi::CompletionCounts. All is done under the CQ's lock.
template <class Qp>
class CompletionRing {
public:
    // Also after a resize, which keeps the indices. At most `depth` entries wait at a time.
    void adopt(abi::Ring ring, uint32_t depth) {
        ring_ = ring;
        spare_slots_ = ring.capacity() - depth;
        expect_daemon_to_fill(ring.slot(0), ring.capacity() * sizeof(abi::Cqe));
    }

    // The oldest entry, or null.
    const abi::Cqe* peek() {
        for (;; ++consumed_, --discarded_) {
            if (consumed_ == produced_) {
                produced_ = ring_.header().produced.load(std::memory_order_acquire);
                if (consumed_ == produced_) return nullptr;
                ring_.prefetch_first(consumed_, produced_);
            }
            if (discards_.empty() || !strike_off(at(consumed_))) [[likely]]
                return &at(consumed_);
        }
    }

    bool has_entry_since_last_event() const {
        return ring_.header().notified != ring_.header().produced;
    }

    // Consumes what peek returned. Calls visit(entry, wr_id) while the entry is still there.
    template <class Host, class Visit>
    void pop(Host& host, Visit visit) {
        const abi::Cqe& entry = at(consumed_++);
        ring_.prefetch_to_read(consumed_, produced_);
        Qp* qp = reinterpret_cast<Qp*>(entry.qp_cookie);
        // The CQ's slot comes free before the QP's, or another thread's post could overrun it.
        if (entry.flags & abi::kCqeSend) {
            const auto index = static_cast<uint32_t>(entry.wr_id);
            visit(entry, qp->sends.wr_id(index));
            release();
            ++qp->polled.sends;
            return qp->sends.free_before(index + 1);
        }
        if (entry.flags & abi::kCqeInlineScatter) host.scatter(entry);
        visit(entry, entry.wr_id);
        release();
        if (!qp) return;
        ++qp->polled.receives;
        qp->receives.free_before(qp->receives.freed() + 1);
    }

    // Drops a QP's oldest `count` entries. They stop counting against the CQ's depth at once, but
    // stay in the ring until a poll passes them or they outgrow its spare slots. So each costs
    // about the same, however many others wait.
    void discard(const Qp& qp, uint32_t count) {
        if (count == 0) return;
        discards_[reinterpret_cast<uint64_t>(&qp)] += count;
        discarded_ += count;
        if (discarded_ > spare_slots_) sweep();
        release();
    }
    // For when the daemon has gone, and with it the count and any use for the slots.
    void discard_all(const Qp& qp) { discards_[reinterpret_cast<uint64_t>(&qp)] = UINT32_MAX; }

    // Removes the discarded entries. The others move up into the gaps, which frees the oldest
    // slots.
    void sweep() {
        constexpr uint8_t kStruckOff = 0xff;
        if (discards_.empty()) return;
        produced_ = ring_.header().produced.load(std::memory_order_acquire);
        for (uint32_t index = consumed_; index != produced_; ++index)
            if (strike_off(at(index))) at(index).flags = kStruckOff;
        uint32_t kept_from = produced_;
        for (uint32_t index = produced_; index-- != consumed_;)
            if (at(index).flags != kStruckOff) at(--kept_from) = at(index);
        consumed_ = kept_from;
        discarded_ = 0;
    }

private:
    abi::Cqe& at(uint32_t index) const { return *reinterpret_cast<abi::Cqe*>(ring_.slot(index)); }
    void release() const {
        ring_.header().consumed.store(consumed_ + discarded_, std::memory_order_release);
    }

    // Whether the entry is one of the discarded, which is then accounted for.
    [[gnu::noinline]] bool strike_off(const abi::Cqe& entry) {
        const auto found = discards_.find(entry.qp_cookie);
        if (found == discards_.end()) return false;
        if (--found->second == 0) discards_.erase(found);
        return true;
    }

    abi::Ring ring_;
    uint32_t produced_ = 0;  // as last seen
    uint32_t consumed_ = 0;
    uint32_t spare_slots_ = 0;
    // How many discarded entries are still in the ring: in all, and by cookie.
    uint32_t discarded_ = 0;
    std::unordered_map<uint64_t, uint32_t> discards_;
};

}  // namespace uroce::verbs
