// What a process and the daemon share, besides rings, to keep registered memory as if pinned.
#pragma once

#include <linux/futex.h>
#include <pthread.h>

#include <atomic>
#include <cstdint>

#include "abi/limits.hpp"

namespace uroce::abi {

// Whether the shim may copy a small payload by itself.
enum class RegionState : uint8_t {
    absent,   // deregistered, or never the shim's to touch
    intact,   // private memory, as it was registered
    changed,  // some of it was unmapped, moved or protected, and only the daemon knows which
};

// What became of the range of a BeginChange. The rest of it is gone.
struct ChangeOutcome {
    std::atomic<uint64_t> kept;  // bytes from its start
    std::atomic<uint64_t> now_at;
    std::atomic<uint32_t> done;
};

// One for each process in a context. The daemon trusts nothing that it reads here.
struct MemoryStatus {
    static constexpr uint32_t kMaxChanges = 1024;

    // By the top 24 bits of the key.
    std::atomic<RegionState>& region(uint32_t number) { return regions[number % kMaxKeys]; }
    bool is_intact(uint32_t number) { return !updating && region(number) == RegionState::intact; }

    // The kernel has reported a change, and `regions` may not show it yet.
    std::atomic<uint32_t> updating;
    ChangeOutcome changes[kMaxChanges];
    std::atomic<RegionState> regions[kMaxKeys];
};

// Programs can only read it. The daemon holds the mutex, which is robust: the kernel clears its
// owner when the daemon dies, so a poll sees that without a system call.
struct LifeSign {
    bool is_alive() const {
        return __atomic_load_n(&held.__data.__lock, __ATOMIC_RELAXED) & FUTEX_TID_MASK;
    }

    pthread_mutex_t held;
};

}  // namespace uroce::abi
