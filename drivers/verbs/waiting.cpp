#include "verbs/waiting.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

#include "base/cpus.hpp"

namespace uroce::verbs {
namespace {

using namespace std::chrono_literals;

constexpr Duration kTimeBetweenMoves = 1ms;
// A few bursts. The kernel adds its timer slack, usually 50 microseconds, to each of these.
constexpr Duration kStreamingNap = 100us;
constexpr Duration kShortestNap = 1ns;

// The C library's own would make a poll a cancellation point.
void nap(Duration time) {
    const int saved_errno = errno;
    const timespec span{0, time.count()};
    ::syscall(SYS_clock_nanosleep, CLOCK_MONOTONIC, 0, &span, nullptr);
    errno = saved_errno;
}

}  // namespace

void Waiting::for_completion(Workers workers) {
    const Time now = Clock::now();
    if (keep_clear_of(workers, now)) return nap(kStreamingNap);
    if (yielder_.is_crowded(now)) return nap(kShortestNap);
    yielder_.offer_core(now);
}

bool Waiting::keep_clear_of(Workers workers, Time now) {
    CpuBits taken = 0;
    bool streaming = false;
    for (const abi::Doorbell& worker : workers) {
        taken |= worker.worker_cpus.load(std::memory_order_relaxed);
        streaming |= worker.worker_streaming.load(std::memory_order_relaxed) != 0;
    }
    if ((taken & this_cpu()) && now >= next_move_) {
        const int saved_errno = errno;
        move_away_from(taken);
        errno = saved_errno;
        next_move_ = now + kTimeBetweenMoves;
    }
    return streaming && ((taken & this_cpu()) || !yielder_.is_alone());
}

}  // namespace uroce::verbs
