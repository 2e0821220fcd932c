// When a worker spins, yields, sleeps or uses a second core.
#pragma once

#include <algorithm>
#include <cstddef>

#include "sched/core_sharing.hpp"

namespace uroce::sched {

// Whether each worker gets a DMA helper thread. `lcore_cpus` is how many CPUs one worker may run
// on, and `usable_cpus` how many the whole daemon can keep busy.
constexpr bool has_cores_for_helpers(unsigned lcore_cpus, unsigned usable_cpus, unsigned workers) {
    return std::min(lcore_cpus, usable_cpus) >= 2 * workers;
}

// A worker is "streaming" while it moves large bursts without a break. The programs then have much
// outstanding, so they can sleep between polls, and their core is free for the DMA helper. If a
// stream breaks soon after they were told so, they had too little outstanding to sleep.
class WorkerPolicy {
public:
    // Less than this is copied sooner than it is handed to another core.
    static constexpr size_t kLeastForHelper = 96 << 10;

    explicit WorkerPolicy(bool never_yields) : never_yields_(never_yields) {}

    bool is_streaming() const { return streaming_; }
    bool may_use_helper(Time now) const { return streaming_ && !helping_.is_off(now); }

    // For a turn that did some work.
    void note_work(Time start, Time end, size_t bytes) {
        last_work_ = end;
        const Duration gap = start - last_large_burst_;
        if (gap > (bytes < kLargeBurst ? kRunUp : kLostSlice)) end_stream(start);
        if (bytes < kLargeBurst) return;
        if (stream_start_ == kNever) stream_start_ = start;
        last_large_burst_ = start;
        streaming_ = start - stream_start_ > kRunUp && !streams_.is_off(start);
    }

    // For a turn that gave the helper a job, which the worker may have had to take back. If either
    // loses a time slice, the second core is somebody else's, and using it slows both parties.
    void note_helper_turn(Time start, Time end, bool was_helped) {
        unhelped_ += end - start;
        const bool lost_slice = unhelped_ > kLostSlice;
        if (lost_slice) helping_.note_failure(end);
        if (lost_slice || was_helped) unhelped_ = {};
    }

    // For a turn that found nothing to do. `has_backlog()` says whether work requests are waiting
    // for the peer. A sleep's time is its limit, if something can't wake the worker by itself.
    template <class HasBacklog>
    Action when_idle(Time now, const CoreSharing& core, const HasBacklog& has_backlog) {
        const Duration idle = now - last_work_;
        if (idle > kGapInStream && stream_start_ != kNever && !has_backlog()) end_stream(now);
        if (never_yields_) return {Action::spin};
        const bool crowded = core.is_crowded(now);
        if (idle > (crowded ? kCrowdedTime : kYieldingTime))
            return {Action::sleep, std::min(idle / 4, kLongestPollInterval)};
        return crowded ? Action{Action::spin} : core.spin_or_yield(now);
    }

    void note_sleep(Time now) { end_stream(now); }
    // The control plane may be waiting for this very core, to take the result of its call.
    Action after_call() const { return {never_yields_ ? Action::spin : Action::yield}; }

private:
    // Waking costs about ten microseconds, so a gap shorter than this is worth waiting out.
    static constexpr Duration kYieldingTime = std::chrono::microseconds(300);
    // Beside a thread that never yields, the worker spins for this long instead.
    static constexpr Duration kCrowdedTime = std::chrono::microseconds(10);
    static constexpr Duration kLongestPollInterval = std::chrono::milliseconds(1);
    static constexpr size_t kLargeBurst = 32 << 10;
    // How long large bursts must go on to be a stream, and the idle time that ends one.
    static constexpr Duration kRunUp = std::chrono::microseconds(200);
    static constexpr Duration kGapInStream = std::chrono::microseconds(30);

    void end_stream(Time now) {
        if (streaming_ && now - stream_start_ < 3 * kRunUp) streams_.note_failure(now);
        streaming_ = false;
        stream_start_ = kNever;
    }

    const bool never_yields_;
    bool streaming_ = false;
    Time last_work_;
    Time stream_start_ = kNever;
    Time last_large_burst_;
    BackOff streams_;
    BackOff helping_;
    Duration unhelped_{};
};

}  // namespace uroce::sched
