#include "worker/frames.hpp"

#include <rte_errno.h>
#include <rte_ring.h>

#include <algorithm>

#include "base/error.hpp"
#include "wire/packet.hpp"
#include "worker/mbuf.hpp"

namespace uroce::worker {
namespace {

constexpr unsigned kCacheSize = 256;
constexpr uint16_t kDataRoom = RTE_PKTMBUF_HEADROOM + 4352;
static_assert(kDataRoom >= RTE_PKTMBUF_HEADROOM + wire::kMaxFrameSize);

}  // namespace

FramePool::FramePool(unsigned frames)
    : pool_(rte_pktmbuf_pool_create("uroce", frames, kCacheSize, 0, kDataRoom, SOCKET_ID_ANY),
            rte_mempool_free) {
    if (!pool_)
        fail(ENOMEM, "make {} buffers of {} bytes: {}; give EAL more memory with -m", frames,
             kDataRoom, rte_strerror(rte_errno));
}

bool FramePool::allocate(std::span<rte_mbuf*> frames) const {
    if (rte_mempool_get_bulk(get(), reinterpret_cast<void**>(frames.data()), frames.size()) != 0)
        return false;
    taken_over(frames);
    std::ranges::for_each(frames, rte_pktmbuf_reset);
    return true;
}

rte_mbuf* FramePool::copy(wire::Bytes frame) const {
    rte_mbuf* copy = nullptr;
    if (frame.size() > kDataRoom - RTE_PKTMBUF_HEADROOM || !allocate({&copy, 1})) return nullptr;
    copy->pkt_len = copy->data_len = frame.size();
    is_from_outside(copy) = false;
    std::ranges::copy(frame, bytes_of(copy).begin());
    return copy;
}

void free_frames(std::span<rte_mbuf*> frames) {
    given_away(frames);
    rte_pktmbuf_free_bulk(frames.data(), frames.size());
}

FrameRing::FrameRing(unsigned capacity) {
    static unsigned rings_made = 0;
    ring_ = rte_ring_create(fmt::format("uroce-{}", rings_made++).c_str(), capacity, SOCKET_ID_ANY,
                            RING_F_SC_DEQ | RING_F_MP_HTS_ENQ);
    if (!ring_) fail(ENOMEM, "make a ring: {}", rte_strerror(rte_errno));
}

FrameRing::~FrameRing() {
    for (rte_mbuf* frame = nullptr; pop({&frame, 1});) free_frame(frame);
    rte_ring_free(ring_);
}

// ThreadSanitizer would take the volatile indices inside DPDK's ring for races.
[[gnu::no_sanitize_thread]] bool FrameRing::push(rte_mbuf* frame) {
    given_away({&frame, 1});
    return rte_ring_enqueue(ring_, frame) == 0;
}

[[gnu::no_sanitize_thread]] size_t FrameRing::pop(std::span<rte_mbuf*> frames) {
    const size_t count = rte_ring_sc_dequeue_burst(ring_, reinterpret_cast<void**>(frames.data()),
                                                   frames.size(), nullptr);
    taken_over(frames.first(count));
    return count;
}

bool FrameRing::empty() const { return rte_ring_empty(ring_); }

wire::Bytes contents(const rte_mbuf* frame) { return bytes_of(frame); }

}  // namespace uroce::worker
