// What the workers tell programs for lib/sched's decisions. Programs can only read it, and a wrong
// or stale hint costs only speed.
#pragma once

#include <atomic>
#include <cstdint>

#include "abi/memory.hpp"
#include "abi/rings.hpp"

namespace uroce::abi {

struct alignas(kCacheLine) WorkerHints {
    std::atomic<uint64_t> cpus;       // as sched::CpuBits
    std::atomic<uint32_t> streaming;  // see sched::WorkerPolicy
};

// One for the whole daemon.
struct DaemonPage {
    LifeSign life_sign;
    WorkerHints workers[kMaxWorkers];
};

}  // namespace uroce::abi
