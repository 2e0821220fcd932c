// Lets two threads take turns at being one worker.
//
// The thread that has drafted a large batch passes the baton on, fetches the payloads and seals
// them, and then takes the baton back to deliver them. So two cores copy and checksum at once, and
// each batch stays in one core's cache.
#pragma once

#include <atomic>

#include "base/cpus.hpp"
#include "base/time.hpp"

namespace uroce::worker {

class Relay {
public:
    static constexpr unsigned kRunners = 2;
    static constexpr unsigned other(unsigned runner) { return 1 - runner; }

    void pass_to(unsigned runner) {
        passed_on_.store(this_cpu(), std::memory_order_relaxed);
        baton_ = runner;
        baton_.notify_all();
    }

    // Waits for the baton, and returns false if the relay has ended instead. With `may_reclaim`,
    // also takes back one that the other runner has yet to pick up.
    bool await(unsigned runner, bool may_reclaim) {
        for (const Time sleep_at = Clock::now() + kPatience;;) {
            unsigned seen = baton_;
            if (seen == kEnded) return false;
            if (seen == runner && passed_on_.load(std::memory_order_relaxed) == this_cpu())
                move_away_from(this_cpu());
            if (seen == runner || (may_reclaim && seen != kHeld)) {
                if (baton_.compare_exchange_strong(seen, kHeld)) return true;
            } else if (Clock::now() > sleep_at) {
                baton_.wait(seen);
            }
        }
    }

    // For the holder.
    void end() { pass_to(kEnded); }

private:
    static constexpr unsigned kHeld = kRunners;
    static constexpr unsigned kEnded = kRunners + 1;
    static constexpr Duration kPatience = std::chrono::microseconds(100);

    std::atomic<unsigned> baton_ = 0;
    std::atomic<CpuBits> passed_on_ = 0;
};

}  // namespace uroce::worker
