#pragma once

#include <pthread.h>
#include <sys/single_threaded.h>

#include <array>
#include <atomic>

#include "abi/rings.hpp"
#include "base/time.hpp"
#include "sched/thread.hpp"
#include "sched/waits.hpp"

namespace uroce::verbs {

// Marks a thread that is copying a payload out of a completion. Another thread's mprotect or mremap
// waits for it.
class Copying {
public:
    Copying() {
        if (count_) ++*count_;
    }
    Copying(const Copying&) = delete;
    ~Copying() {
        if (count_) count_->fetch_sub(1, std::memory_order_release);
    }

    // There is a limit, since a signal handler may have interrupted this very thread's copy.
    static void await_those_begun() {
        const Time deadline = Clock::now() + std::chrono::milliseconds(100);
        for (const Stripe& stripe : stripes_)
            for (unsigned looks = 0; stripe.count > 0 && Clock::now() < deadline; ++looks)
                sched::perform(sched::kForOtherThread.after(looks));
    }
    // In a forked child.
    static void forget_all() {
        for (Stripe& stripe : stripes_) stripe.count = 0;
    }

private:
    // Threads count apart, so that they seldom share a cache line.
    struct alignas(abi::kCacheLine) Stripe {
        std::atomic<unsigned> count;
    };
    static std::atomic<unsigned>* count_of_this_thread() {
        return &stripes_[::pthread_self() * 0x9e3779b97f4a7c15 >> 58].count;
    }

    static inline std::array<Stripe, 64> stripes_{};
    std::atomic<unsigned>* count_ = __libc_single_threaded ? nullptr : count_of_this_thread();
};

}  // namespace uroce::verbs
