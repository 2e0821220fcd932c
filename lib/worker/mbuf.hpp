// The data path's view of an mbuf.
#pragma once

#include <rte_mbuf.h>

#include "wire/bytes.hpp"

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#endif

namespace uroce::worker {

inline wire::MutableBytes bytes_of(const rte_mbuf* frame) {
    return {rte_pktmbuf_mtod(frame, uint8_t*), frame->data_len};
}

// Set on a frame from outside the daemon, which no capture has seen yet.
inline uint32_t& is_from_outside(rte_mbuf* frame) { return frame->hash.usr; }

// ThreadSanitizer cannot see the ordering that DPDK's rings and pools give.
#ifdef __SANITIZE_THREAD__
inline void given_away(std::span<rte_mbuf*> frames) {
    for (rte_mbuf* frame : frames) __tsan_release(frame);
}
inline void taken_over(std::span<rte_mbuf*> frames) {
    for (rte_mbuf* frame : frames) __tsan_acquire(frame);
}
#else
inline void given_away(std::span<rte_mbuf*> /*frames*/) {}
inline void taken_over(std::span<rte_mbuf*> /*frames*/) {}
#endif

}  // namespace uroce::worker
