// How a polling thread shares its core.
//
// With a core to itself it should spin, because a yield leaves it blind for up to a microsecond.
// Beside another poller it must yield at once. Beside a thread that never yields it must sleep,
// because a yield would cost it a whole time slice, and only a sleeper can preempt.
#pragma once

#include <utility>

#include "sched/action.hpp"
#include "sched/back_off.hpp"

namespace uroce::sched {

// Longer than any poller keeps a core.
inline constexpr Duration kLostSlice = std::chrono::microseconds(700);

class CoreSharing {
public:
    // Whether the thread has lately had its core to itself.
    bool is_alone() const { return alone_; }
    // Whether its yields have lately cost whole time slices.
    bool is_crowded(Time now) const { return yielding_.is_off(now); }

    // For a thread that has nothing to do.
    Action spin_or_yield(Time now) const {
        return {alone_ && now - last_yield_ <= kSpinningTime ? Action::spin : Action::yield};
    }

    void note_yield(Time from, Time to) {
        last_yield_ = to;
        if (to - from > kLostSlice) yielding_.note_failure(to);
    }

    bool wants_cpu_time(Time now) const { return now - sampled_at_ > kSamplingTime; }
    // `used` is the thread's total.
    void note_cpu_time(Time now, Duration used) {
        const Duration elapsed = now - std::exchange(sampled_at_, now);
        const Duration away = elapsed - (used - std::exchange(used_, used));
        alone_ = away < elapsed / 8;
    }

private:
    static constexpr Duration kSpinningTime = std::chrono::microseconds(10);
    static constexpr Duration kSamplingTime = std::chrono::microseconds(250);

    Time last_yield_;
    Time sampled_at_;
    Duration used_{};
    BackOff yielding_;
    bool alone_ = false;
};

}  // namespace uroce::sched
