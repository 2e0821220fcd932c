// The producing side of a receive queue or an SRQ.
#pragma once

#include <atomic>

#include "abi/rings.hpp"
#include "verbs/allowance.hpp"
#include "verbs/memcheck.hpp"

namespace uroce::verbs {

// `Host` is the Context, or the simulation's stand-in. One thread posts at a time.
template <class Host>
class ReceiveRing {
public:
    enum class Kind : uint8_t { of_a_qp, shared };

    void open(Host& host, Kind kind, Allowance sges) {
        host_ = &host;
        kind_ = kind;
        sges_ = sges;
    }
    // Also after a resize, which keeps the indices.
    void adopt(abi::Ring ring, Allowance slots) {
        ring_ = ring;
        slots_ = slots;
    }
    explicit operator bool() const { return static_cast<bool>(ring_); }

    // Returns 0, or the error with `wr` left at the request that failed.
    int add(ibv_recv_wr*& wr) {
        for (; wr; wr = wr->next) {
            if (!has_room())
                return host_->fail_verb(ENOMEM, "{}: all {} slots of the queue are taken", verb(),
                                        slots_.granted());
            const auto count = static_cast<uint32_t>(wr->num_sge);
            if (!admits(sges_, count, "SGEs"))
                return host_->fail_verb(EINVAL, "{}: num_sge is {}, above the queue's {}", verb(),
                                        wr->num_sge, sges_.granted());
            ring_.prefetch_to_write(produced_);
            auto* wqe = reinterpret_cast<abi::ReceiveWqe*>(ring_.slot(produced_++));
            *wqe = {wr->wr_id, count};
            for (uint32_t i = 0; i < count; ++i)
                reinterpret_cast<ibv_sge*>(wqe + 1)[i] = wr->sg_list[i];
            expect_daemon_to_fill({wr->sg_list, count});
        }
        return 0;
    }
    bool publish_needs_doorbell() const { return ring_.publish_needs_doorbell(produced_); }
    // An SRQ has no doorbell.
    void publish() const { ring_.header().produced.store(produced_, std::memory_order_release); }

    // The rest is for whoever polls a QP's own queue, under the CQ's lock.
    uint32_t freed() const { return freed_.load(std::memory_order_relaxed); }
    void free_before(uint32_t index) { freed_.store(index, std::memory_order_release); }
    bool has_outstanding() const { return ring_ && freed() != ring_.header().produced; }
    uint64_t oldest_wr_id() const {
        return reinterpret_cast<const abi::ReceiveWqe*>(ring_.slot(freed()))->wr_id;
    }

private:
    const char* verb() const {
        return kind_ == Kind::shared ? "ibv_post_srq_recv" : "ibv_post_recv";
    }

    // An SRQ's slots come free as the worker takes them.
    bool has_room() {
        const auto needed = [&] {
            return produced_ - freed_.load(std::memory_order_acquire) + 1ULL;
        };
        if (slots_.needs_no_spare(needed())) [[likely]]
            return true;
        if (kind_ == Kind::shared) freed_ = ring_.header().consumed.load();
        return admits(slots_, needed(), "outstanding requests");
    }

    bool admits(Allowance& allowance, uint64_t used, const char* what) {
        return allowance.admits(used, [&](uint32_t asked) {
            tolerate(*host_, "{}: {} {} are more than the {} that the queue was asked for", verb(),
                     used, what, asked);
        });
    }

    Host* host_ = nullptr;
    Kind kind_ = Kind::of_a_qp;
    abi::Ring ring_;
    Allowance slots_;
    Allowance sges_;
    uint32_t produced_ = 0;
    // Up to here the slots are free again.
    std::atomic<uint32_t> freed_ = 0;
};

}  // namespace uroce::verbs
