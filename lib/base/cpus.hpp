#pragma once

#include <sched.h>

#include <cstdint>

namespace uroce {

// A set of CPUs as one word. Past 64 they share bits, which is good enough for a hint.
using CpuBits = uint64_t;

inline CpuBits bit_of_cpu(int cpu) { return CpuBits{1} << static_cast<unsigned>(cpu) % 64; }
inline CpuBits this_cpu() { return bit_of_cpu(::sched_getcpu()); }

// Moves the calling thread to another of its CPUs, if it has one, and leaves its affinity as it
// was. The kernel counts a polling thread as a busy one, and so never finds the better placing.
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

}  // namespace uroce
