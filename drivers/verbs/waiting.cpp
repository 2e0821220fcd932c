#include "verbs/waiting.hpp"

#include "sched/thread.hpp"

namespace uroce::verbs {
namespace {

struct ThisThread {
    static Duration longest_gap() {
        int (*volatile const call)() = [] { return 0; };
        Duration least = Duration::max();
        for (int tries = 0; tries < 4; ++tries) {
            const Time before = Clock::now();
            for (int calls = 0; calls < 32; ++calls) call();
            least = std::min(least, Clock::now() - before);
        }
        return sched::longest_gap_between_polls(least);
    }
    static bool is_real_time() { return sched::is_real_time_thread(); }
    static sched::CpuBits cpu() { return sched::this_cpu(); }

    unsigned worker_count() const { return doorbells.size(); }
    sched::WorkerState worker(unsigned index) const {
        const abi::WorkerHints& hints = daemon.workers[index];
        return {hints.cpus.load(std::memory_order_relaxed),
                hints.streaming.load(std::memory_order_relaxed) != 0,
                doorbells[index].worker_asleep.load(std::memory_order_relaxed) != 0};
    }

    std::span<const abi::Doorbell> doorbells;
    const abi::DaemonPage& daemon;
};

}  // namespace

bool Waiting::after_empty_poll(const void* cq, std::span<const abi::Doorbell> doorbells,
                               const abi::DaemonPage& daemon) {
    const Time now = Clock::now();
    const auto action = policy_.after_empty_poll(cq, now, core_, ThisThread{doorbells, daemon});
    if (!action) return false;
    sched::perform(*action, core_, now);
    policy_.note_action_done(Clock::now());
    return true;
}

}  // namespace uroce::verbs
