// Valgrind cannot see what the daemon writes, and would take it for uninitialised.
#pragma once

#include <infiniband/verbs.h>
#include <valgrind/memcheck.h>

#include <span>

namespace uroce::verbs {

inline const bool under_valgrind = [] { return RUNNING_ON_VALGRIND != 0; }();

[[gnu::cold, gnu::noinline]] inline void mark_defined(uint64_t address, size_t size) {
    VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(address, size);
}

// For the buffers of a receive, READ or atomic, as it is posted.
inline void expect_daemon_to_fill(std::span<const ibv_sge> sges) {
    if (under_valgrind) [[unlikely]]
        for (const ibv_sge& sge : sges) mark_defined(sge.addr, sge.length);
}

// For a writable region, and for a ring, which an earlier one may have left uninitialised bytes in.
inline void expect_daemon_to_fill(const void* memory, size_t size) {
    if (under_valgrind) mark_defined(reinterpret_cast<uint64_t>(memory), size);
}

}  // namespace uroce::verbs
