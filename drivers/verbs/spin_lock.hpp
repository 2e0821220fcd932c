#pragma once

#include <sched.h>
#include <sys/single_threaded.h>

#include <atomic>

namespace uroce::verbs {

// Costs nothing in a program with one thread, or where the program has promised to use only one.
class SpinLock {
public:
    void disable() { needed_ = false; }

    void lock() {
        if (__libc_single_threaded || !needed_) return held_.store(true, std::memory_order_relaxed);
        while (held_.exchange(true, std::memory_order_acquire)) ::sched_yield();
    }
    void unlock() { held_.store(false, std::memory_order_release); }

private:
    std::atomic<bool> held_ = false;
    bool needed_ = true;
};

}  // namespace uroce::verbs
