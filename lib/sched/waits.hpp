// The short waits for another thread, and how each uses its core meanwhile.
#pragma once

#include <climits>

#include "sched/action.hpp"

namespace uroce::sched {

// Spins, then yields, and then sleeps between looks. Only a sleep surely gives the other thread
// the core: a real-time thread yields to no ordinary one.
struct Wait {
    unsigned spins = 0;
    unsigned yields = 0;
    Duration sleep{};

    Action after(unsigned failed_looks) const {
        if (failed_looks < spins) return {Action::spin};
        return failed_looks - spins < yields ? Action{Action::yield} : Action{Action::sleep, sleep};
    }
};

// In the daemon: the control plane and a worker for each other.
inline constexpr Wait kForWorker{0, 1000, std::chrono::microseconds(50)};
// In the daemon: for a program that is in the middle of munmap or the like.
inline constexpr Wait kForMemoryChange{1, 2, std::chrono::microseconds(20)};
// In a program: for the thread that is posting to the same queue, or polling it.
inline constexpr Wait kForQueueLock{1 << 15, 0, std::chrono::microseconds(20)};
// In a program: for another of its threads to leave the verbs library.
inline constexpr Wait kForOtherThread{0, 0, std::chrono::microseconds(10)};

// A worker and its DMA helper spin for each other for about two bursts, and then block.
inline bool blocks_for_partner(Duration waited) { return waited > std::chrono::microseconds(100); }

// Commands come in runs, and waking the control plane for each would cost more than serving it.
inline bool polls_for_commands(Duration idle) { return idle < std::chrono::microseconds(50); }
// In a program. Most replies come sooner than a sleeping thread can be woken.
inline bool polls_for_reply(Duration waited) { return waited < std::chrono::microseconds(20); }

}  // namespace uroce::sched
