// The system calls behind the policies: what the calling thread is, and what it is told to do.
#pragma once

#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <ctime>

#include "sched/core_sharing.hpp"

namespace uroce::sched {

inline CpuBits bit_of_cpu(int cpu) { return CpuBits{1} << static_cast<unsigned>(cpu) % 64; }
inline CpuBits this_cpu() { return bit_of_cpu(::sched_getcpu()); }

inline bool is_real_time_thread() {
    const int policy = ::sched_getscheduler(0) & ~SCHED_RESET_ON_FORK;
    return policy == SCHED_FIFO || policy == SCHED_RR;
}

inline Duration thread_cpu_time() {
    timespec time{};
    ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return std::chrono::seconds(time.tv_sec) + Duration(time.tv_nsec);
}

inline timespec to_timespec(Duration time) {
    return {time.count() / 1'000'000'000, time.count() % 1'000'000'000};
}

// It runs inside programs too, so it keeps errno and is no cancellation point.
inline void perform(Action action) {
    if (action.kind == Action::spin) return;
    const int saved_errno = errno;
    if (action.kind == Action::yield) {
        ::sched_yield();
    } else {
        const timespec time = to_timespec(action.time);
        ::syscall(SYS_clock_nanosleep, CLOCK_MONOTONIC, 0, &time, nullptr);
    }
    errno = saved_errno;
}

// The same, and tells `sharing` what a yield has cost.
inline void perform(Action action, CoreSharing& sharing, Time now) {
    perform(action);
    if (action.kind != Action::yield) return;
    const Time after = Clock::now();
    sharing.note_yield(now, after);
    if (sharing.wants_cpu_time(after)) sharing.note_cpu_time(after, thread_cpu_time());
}

// For the daemon's own threads only. Moves the caller to another of its CPUs, if it has one, and
// leaves its affinity as it was. The kernel counts a polling thread as a busy one, and so never
// finds the better placing by itself.
inline void move_away_from(CpuBits cpus) {
    cpu_set_t allowed;
    if (::sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
    cpu_set_t others = allowed;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu)
        if (cpus & bit_of_cpu(cpu)) CPU_CLR(cpu, &others);
    if (CPU_COUNT(&others) == 0 || ::sched_setaffinity(0, sizeof others, &others) != 0) return;

    // Somebody else may have set it meanwhile.
    cpu_set_t current;
    if (::sched_getaffinity(0, sizeof current, &current) != 0 || CPU_EQUAL(&current, &others))
        ::sched_setaffinity(0, sizeof allowed, &allowed);
}

}  // namespace uroce::sched
