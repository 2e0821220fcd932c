// The data path's view of an mbuf.
#pragma once

#include <rte_mbuf.h>

#include "wire/bytes.hpp"

namespace uroce::worker {

inline wire::MutableBytes bytes_of(const rte_mbuf* frame) {
    return {rte_pktmbuf_mtod(frame, uint8_t*), frame->data_len};
}

// Set on a frame from outside the daemon, which no capture has seen yet.
inline uint32_t& is_from_outside(rte_mbuf* frame) { return frame->hash.usr; }

}  // namespace uroce::worker
