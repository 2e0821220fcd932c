// Programs poll on words that the NIC writes, and clear them. memcpy overlaps its stores, and so
// can bring back a value that was already taken.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace uroce {
namespace detail {

template <size_t Size>
struct Block {
    using Type [[gnu::vector_size(Size), gnu::may_alias]] = uint8_t;
};

struct Stores {
    // `to` must be aligned to the size.
    template <size_t Size>
    [[gnu::always_inline]] void one() {
        typename Block<Size>::Type block;
        std::memcpy(&block, from, Size);
        *reinterpret_cast<volatile typename Block<Size>::Type*>(to) = block;
        to += Size, from += Size, left -= Size;
    }

    // Ever larger stores until `to` is aligned, then the widest, then ever smaller ones.
    template <size_t Widest, size_t Size = 1>
    [[gnu::always_inline]] void all() {
        if constexpr (Size == Widest) {
#pragma GCC unroll 4
            while (left >= Size) one<Size>();
        } else {
            if ((reinterpret_cast<uintptr_t>(to) & Size) && left >= Size) one<Size>();
            if (left >= 2 * Size) all<Widest, 2 * Size>();
            if (left >= Size) one<Size>();
        }
    }

    uint8_t* to;
    const uint8_t* from;
    size_t left;
};

#ifdef __x86_64__
[[gnu::target("avx512bw")]] inline void store_by_64(Stores stores) { stores.all<64>(); }
[[gnu::target("avx2")]] inline void store_by_32(Stores stores) { stores.all<32>(); }
#endif

}  // namespace detail

// Stores each byte once, in the order of their addresses, and splits no aligned word.
inline void store_once(void* to, const void* from, size_t size) {
    detail::Stores stores{static_cast<uint8_t*>(to), static_cast<const uint8_t*>(from), size};
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512bw")) return detail::store_by_64(stores);
    if (__builtin_cpu_supports("avx2")) return detail::store_by_32(stores);
#endif
    stores.all<16>();
}

// The same for a few bytes. Like a NIC's, these stores are none of a race detector's business.
[[gnu::no_sanitize("thread")]] inline void store_few_once(void* to, const void* from, size_t size) {
    detail::Stores{static_cast<uint8_t*>(to), static_cast<const uint8_t*>(from), size}.all<16>();
}

}  // namespace uroce
