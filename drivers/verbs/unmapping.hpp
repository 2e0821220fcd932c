#pragma once

namespace uroce::verbs {

// False if this library was not preloaded, and so hears of no mprotect or munmap.
bool wrappers_are_in_effect();

}  // namespace uroce::verbs
