// How many CPUs this process really has, and how many workers they are worth.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <string>

namespace uroce::sched {

// The calling thread's affinity or its cgroup's quota, whichever is less. At least 1.
unsigned usable_cpus();

// Returns a file's content, or "" if it cannot be read.
using ReadFile = std::function<std::string(const std::string& path)>;

// The tightest quota of this process's cgroup and of the ancestors that it can see, in cgroup v1 or
// v2. It counts whole CPUs, since a thread that polls would be throttled on a part of one, but is
// at least 1.
std::optional<unsigned> cpu_quota(const ReadFile& read);

// Each worker also has a helper thread, and the programs need the remaining CPUs.
constexpr unsigned workers_for(unsigned cpus) {
    constexpr unsigned kCpusPerWorker = 4;
    constexpr unsigned kMostWorkers = 4;
    return std::clamp(cpus / kCpusPerWorker, 1U, kMostWorkers);
}

}  // namespace uroce::sched
