// What the wrappers of munmap, free and the like share, and what others may ask about them.
#pragma once

#include <dlfcn.h>

#include <cstdint>

namespace uroce::verbs {

// False if this library was not preloaded, and so hears of no mprotect or munmap.
bool wrappers_are_in_effect();
// glibc's allocator calls none of them. Any other may, with its lock held.
bool wrappers_may_allocate();

inline uint64_t number(const void* address) { return reinterpret_cast<uint64_t>(address); }

template <class T>
const void* library_of(T* symbol) {
    Dl_info found{};
    return ::dladdr(reinterpret_cast<const void*>(symbol), &found) ? found.dli_fbase : nullptr;
}

}  // namespace uroce::verbs
