// What the wrappers of munmap, free and the like share, and what others may ask about them.
#pragma once

#include <cstdint>

#include "shim/interpose.hpp"

#ifdef __aarch64__
#define UROCE_FIRST_GLIBC "GLIBC_2.17"
#else
#define UROCE_FIRST_GLIBC "GLIBC_2.2.5"
#endif

// As UROCE_INTERPOSE, but under a hidden version: programs' calls come here, while dlsym still
// finds the C library's function. libfabric, UCX and Open MPI patch what dlsym finds.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define UROCE_INTERPOSE_UNSEEN(Result, name, parameters)                                       \
    [[maybe_unused]] static constinit uroce::shim::Next<Result parameters> next_##name{#name}; \
    __asm__(".symver uroce_" #name "," #name "@" UROCE_FIRST_GLIBC ",remove");                 \
    extern "C" [[gnu::visibility("default")]] Result uroce_##name parameters
// NOLINTEND(bugprone-macro-parentheses)

namespace uroce::verbs {

// False if this library was not preloaded, and so hears of no mprotect or munmap, or if the
// program uses protection keys.
bool wrappers_see_protection();
// glibc's allocator calls none of them. Any other may, with its lock held.
bool wrappers_may_allocate();

inline uint64_t number(const void* address) { return reinterpret_cast<uint64_t>(address); }

}  // namespace uroce::verbs
