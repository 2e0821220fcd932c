// How a polling thread shares its core.
//
// With a core to itself it should spin, because a yield leaves it blind for up to a microsecond.
// Beside another poller it must yield at once. Beside a thread that never yields it must sleep,
// because a yield would cost it a whole time slice, and only a sleeper can preempt.
#pragma once

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <ctime>
#include <utility>

#include "base/back_off.hpp"
#include "base/time.hpp"

namespace uroce {

class Yielder {
public:
    bool is_alone() const { return alone_; }
    bool is_crowded(Time now) const { return crowded_.holds(now); }

    // Yields, but only now and then if nobody else has wanted this core lately.
    void offer_core(Time now) {
        if (!alone_ || now - last_yield_ > kSpinningTime) yield(now);
    }

    // Whether another thread has lately had this core while this one wanted it.
    bool has_rival(Time now) {
        if (now - sampled_at_ > kLostSlice) sample(now);
        return now - rival_seen_ < kRivalMemory;
    }

    void yield(Time now) {
        ::sched_yield();
        last_yield_ = Clock::now();
        if (last_yield_ - now > kLostSlice) crowded_.trip(last_yield_);
        if (last_yield_ - sampled_at_ > kSamplingTime) sample(last_yield_);
    }

    // Longer than any poller keeps a core.
    static constexpr Duration kLostSlice = std::chrono::microseconds(700);

private:
    static constexpr Duration kSpinningTime = std::chrono::microseconds(10);
    static constexpr Duration kSamplingTime = std::chrono::microseconds(250);
    static constexpr Duration kRivalMemory = std::chrono::milliseconds(20);

    void sample(Time now) {
        timespec time{};
        ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
        rusage usage{};
        ::getrusage(RUSAGE_THREAD, &usage);
        const Duration used = std::chrono::seconds(time.tv_sec) + Duration(time.tv_nsec);
        const Duration elapsed = now - std::exchange(sampled_at_, now);
        const Duration away = elapsed - (used - std::exchange(used_, used));
        const bool slept = std::exchange(sleeps_, usage.ru_nvcsw) != usage.ru_nvcsw;
        alone_ = away < elapsed / 8;
        if (!alone_ && !slept) rival_seen_ = now;
    }

    Time last_yield_;
    Time sampled_at_;
    Duration used_{};
    BackOff crowded_;
    Time rival_seen_;
    long sleeps_ = 0;
    bool alone_ = false;
};

}  // namespace uroce
