#pragma once

#include <sys/single_threaded.h>

#include <atomic>

#include "sched/thread.hpp"
#include "sched/waits.hpp"

namespace uroce::verbs {

// Costs nothing in a program with one thread, or where the program has promised to use only one.
class QueueLock {
public:
    void disable() { needed_ = false; }

    void lock() {
        if (__libc_single_threaded || !needed_) return held_.store(1, std::memory_order_relaxed);
        if (held_.exchange(1, std::memory_order_acquire)) wait();
    }
    void unlock() { held_.store(0, std::memory_order_release); }

private:
    // Unlocking wakes nobody, to stay cheap.
    [[gnu::cold, gnu::noinline]] void wait() {
        unsigned looks = 0;
        while (held_.load(std::memory_order_relaxed) ||
               held_.exchange(1, std::memory_order_acquire))
            sched::perform(sched::kForQueueLock.after(looks++));
    }

    std::atomic<uint32_t> held_ = 0;
    bool needed_ = true;
};

}  // namespace uroce::verbs
