#include "verbs/waiting.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include "base/cpus.hpp"
#include "shim/saved_errno.hpp"

namespace uroce::verbs {
namespace {

using namespace std::chrono_literals;

constexpr uint64_t kLeastPolls = 8;
constexpr Duration kPolicyCheckInterval = 1ms;
// A few bursts. The kernel adds its timer slack, usually 50 microseconds, to each of these.
constexpr Duration kStreamingNap = 100us;
constexpr Duration kShortestNap = 1ns;
// A real-time thread has no slack.
constexpr Duration kRealTimeNap = 20us;

// The C library's own would make a poll a cancellation point.
void nap(Duration time) {
    const shim::SavedErrno saved_errno;
    const timespec span{0, time.count()};
    ::syscall(SYS_clock_nanosleep, CLOCK_MONOTONIC, 0, &span, nullptr);
}

// A progress loop, such as MPI's, takes under a microsecond from one poll to the next. On an
// emulated processor everything takes longer, and timing some calls shows by how much.
Duration measure_longest_gap() {
    int (*volatile const call)() = [] { return 0; };
    Duration least = Duration::max();
    for (int tries = 0; tries < 4; ++tries) {
        const Time before = Clock::now();
        for (int calls = 0; calls < 32; ++calls) call();
        least = std::min(least, Clock::now() - before);
    }
    return std::clamp<Duration>(32 * least - 4us, 1us, 30us);
}

bool has_real_time_policy() {
    const int policy = ::sched_getscheduler(0) & ~SCHED_RESET_ON_FORK;
    return policy == SCHED_FIFO || policy == SCHED_RR;
}

}  // namespace

bool Waiting::after_empty_poll(const void* cq, Workers workers) {
    const Time now = Clock::now();
    const bool is_waiting = is_plainly_waiting(cq, now);
    if (next_policy_check_ == Time()) next_policy_check_ = now + kPolicyCheckInterval;
    const bool is_check_due = now >= next_policy_check_;
    if (is_check_due) {
        next_policy_check_ = now + kPolicyCheckInterval;
        is_real_time_ = has_real_time_policy();
    }
    // A real-time thread yields to no worker. Even if it works between its polls, what it has been
    // polling for so long can come only once it sleeps. A worker that seems asleep may have been
    // woken by a timer or a frame.
    const auto may_starve = [&](const abi::Doorbell& worker) {
        const CpuBits cpus = worker.worker_cpus.load(std::memory_order_relaxed);
        const bool asleep = worker.worker_asleep.load(std::memory_order_relaxed);
        return (asleep ? is_waiting && is_check_due : is_waiting || is_check_due) &&
               (!cpus || (cpus & this_cpu()));
    };
    if (is_real_time_ && std::ranges::any_of(workers, may_starve)) {
        nap(kRealTimeNap);
    } else if (is_waiting && !is_real_time_) {
        wait(workers, now);
    } else {
        return false;
    }
    last_poll_ = Clock::now();
    return true;
}

// A program that polls several CQs in turn is waiting only once it has been round them all.
bool Waiting::is_plainly_waiting(const void* cq, Time now) {
    if (longest_gap_ == Duration()) longest_gap_ = measure_longest_gap();
    if (now - std::exchange(last_poll_, now) > longest_gap_) polls_ = 0;
    const bool has_come_round = cq == marked_cq_;
    // The mark moves on ever more rarely, so it settles on a CQ of the round, however long that is.
    if (std::has_single_bit(++polls_)) marked_cq_ = cq;
    return has_come_round && polls_ >= kLeastPolls;
}

void Waiting::wait(Workers workers, Time now) {
    CpuBits taken = 0;
    bool streaming = false;
    for (const abi::Doorbell& worker : workers) {
        taken |= worker.worker_cpus.load(std::memory_order_relaxed);
        streaming |= worker.worker_streaming.load(std::memory_order_relaxed) != 0;
    }
    if (streaming && ((taken & this_cpu()) || !yielder_.is_alone())) return nap(kStreamingNap);
    if (yielder_.is_crowded(now)) return nap(kShortestNap);
    yielder_.offer_core(now);
}

}  // namespace uroce::verbs
