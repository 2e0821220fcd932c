#pragma once

namespace uroce::verbs {

// False if this library was not preloaded, and so hears of no mprotect or munmap.
bool wrappers_are_in_effect();
// glibc's allocator calls none of them. Any other may, with its lock held.
bool wrappers_may_allocate();

}  // namespace uroce::verbs
