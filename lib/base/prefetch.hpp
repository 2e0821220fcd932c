#pragma once

#include <cstddef>
#include <span>

namespace uroce {

// A cache line that another core has written takes 100 ns or more to come. Asked for together,
// many come in that time.
template <class T>
void prefetch_from_other_core(std::span<T> items) {
    constexpr size_t kSmallestCacheLine = 64;
    const auto bytes = std::as_bytes(items);
    for (size_t at = 0; at < bytes.size(); at += kSmallestCacheLine) __builtin_prefetch(&bytes[at]);
}

}  // namespace uroce
