#pragma once

#include <linux/futex.h>
#include <sys/single_threaded.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

#include "shim/saved_errno.hpp"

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
    // Spinning is enough while the holder runs. If it doesn't, only sleeping surely gives it the
    // core: a real-time thread yields to no ordinary one. Unlocking wakes nobody, to stay cheap.
    [[gnu::cold, gnu::noinline]] void wait() {
        constexpr unsigned kSpins = 1 << 15;
        constexpr timespec kNap{0, 20'000};
        const shim::SavedErrno saved_errno;
        unsigned tries = 0;
        while (held_.load(std::memory_order_relaxed) ||
               held_.exchange(1, std::memory_order_acquire))
            if (++tries > kSpins) ::syscall(SYS_futex, &held_, FUTEX_WAIT_PRIVATE, 1, &kNap);
    }

    std::atomic<uint32_t> held_ = 0;
    bool needed_ = true;
};

}  // namespace uroce::verbs
