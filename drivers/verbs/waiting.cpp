#include "verbs/waiting.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

#include "base/cpus.hpp"

namespace uroce::verbs {
namespace {

using namespace std::chrono_literals;

constexpr Duration kTimeBetweenMoves = 1ms;
constexpr Duration kLongestHandOver = 200us;
constexpr unsigned kMostMisses = 3;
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

void Waiting::after_lone_write(const abi::RingHeader& sends, uint32_t received_before,
                               Workers workers) {
    const bool same_qp = std::exchange(last_writer_, &sends) == &sends;
    if (std::exchange(received_at_last_write_, received_before) == received_before || !same_qp)
        return;
    const Time start = Clock::now();
    if (keep_clear_of(workers, start) || unanswered_.holds(start) || !yielder_.has_rival(start))
        return;

    const auto answered = [&] {
        return sends.writes_received.load(std::memory_order_relaxed) != received_before;
    };
    // Between sessions the kernel keeps shares equal, and ignores yields until this thread has made
    // up for the time that the other had. So one yield is not enough.
    for (Time now = start; !answered() && now - start < kLongestHandOver; now = Clock::now())
        yielder_.yield(now);
    if (!answered()) nap(kShortestNap);
    misses_ = answered() ? 0 : misses_ + 1;
    if (misses_ > kMostMisses) unanswered_.trip(Clock::now());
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
