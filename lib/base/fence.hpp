// Memory barriers, for the orderings that Arm gives only when asked.
#pragma once

#include <atomic>

namespace uroce {

// ThreadSanitizer doesn't model fences, and GCC warns of that. These order what it cannot see
// anyway: stores that another process reads.
#pragma GCC diagnostic push
#if defined(__SANITIZE_THREAD__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wtsan"
#endif

// Earlier stores become visible before later ones, also those that the kernel makes for us.
inline void store_fence() { std::atomic_thread_fence(std::memory_order_release); }
// Earlier stores become visible before later loads are made.
inline void full_fence() { std::atomic_thread_fence(std::memory_order_seq_cst); }

#pragma GCC diagnostic pop

}  // namespace uroce
