#include "inheritance.hpp"

#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <functional>
#include <vector>

namespace uroce::cli {
namespace {

// The kernel's own defaults.
constexpr rlim_t kUsualStack = 8 << 20;
constexpr rlim_t kMostDescriptors = 1 << 20;
constexpr unsigned long kUsualTimerSlack = 50'000;
constexpr int kIoPriorityOfProcess = 1;

// The limits that can hinder a daemon.
constexpr __rlimit_resource kBindingLimits[] = {
    RLIMIT_CPU, RLIMIT_FSIZE, RLIMIT_DATA, RLIMIT_STACK, RLIMIT_NPROC, RLIMIT_NOFILE, RLIMIT_AS};

void lift_limit(__rlimit_resource resource) {
    const rlim_t most = resource == RLIMIT_NOFILE ? kMostDescriptors : RLIM_INFINITY;
    // A thread's stack is as large as this limit, and a daemon should leave no core in /.
    const rlim_t wanted = resource == RLIMIT_STACK  ? kUsualStack
                          : resource == RLIMIT_CORE ? 0
                                                    : RLIM_INFINITY;
    rlimit inherited{};
    ::getrlimit(resource, &inherited);
    for (const rlim_t hard : {std::max(most, inherited.rlim_max), inherited.rlim_max}) {
        const rlimit limit{std::min(wanted, hard), hard};
        if (::setrlimit(resource, &limit) == 0) return;
    }
}

// The priority and hard limits, which only privilege can raise again. For each, more is better.
// Empty if they can't be read.
std::vector<rlim_t> freedoms_of(pid_t process) {
    constexpr int kNicest = 19;
    errno = 0;
    const int nice = std::max(::getpriority(PRIO_PROCESS, process), 0);
    const bool is_idle = (::sched_getscheduler(process) & ~SCHED_RESET_ON_FORK) == SCHED_IDLE;
    std::vector<rlim_t> freedoms{static_cast<rlim_t>(kNicest - nice), !is_idle};
    for (const __rlimit_resource resource : kBindingLimits) {
        rlimit limit{};
        ::prlimit(process, resource, nullptr, &limit);
        freedoms.push_back(limit.rlim_max);
    }
    return errno == 0 ? freedoms : std::vector<rlim_t>();
}

}  // namespace

void shed_inheritance() {
    // First, since limits decide how far the priority may rise.
    for (int resource = 0; resource < RLIMIT_NLIMITS; ++resource)
        lift_limit(static_cast<__rlimit_resource>(resource));
    ::setpriority(PRIO_PROCESS, 0, 0);
    const sched_param no_priority{};
    ::sched_setscheduler(0, SCHED_OTHER, &no_priority);
    ::syscall(SYS_ioprio_set, kIoPriorityOfProcess, 0, 0);
    // The kernel leaves out those that the cpuset lacks.
    cpu_set_t all_cpus;
    std::memset(&all_cpus, 0xff, sizeof all_cpus);
    ::sched_setaffinity(0, sizeof all_cpus, &all_cpus);
    ::syscall(SYS_set_mempolicy, MPOL_DEFAULT, nullptr, 0);
    ::prctl(PR_SET_TIMERSLACK, kUsualTimerSlack);
    ::prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0);
    ::umask(S_IWGRP | S_IWOTH);
    std::ofstream("/proc/self/oom_score_adj") << 0;
}

bool could_start_freer_daemon(pid_t daemon) {
    const std::vector<rlim_t> ours = freedoms_of(0);
    const std::vector<rlim_t> theirs = freedoms_of(daemon);
    return ours != theirs && std::ranges::equal(ours, theirs, std::greater_equal());
}

}  // namespace uroce::cli
