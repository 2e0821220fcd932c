#include "transport/receive_queue.hpp"

#include <algorithm>
#include <cstring>

namespace uroce::transport {

uint32_t ReceiveQueue::posted() {
    if (!ring_) return 0;
    const uint32_t produced = ring_.header().produced.load();
    // An index that no honest program could have written posts nothing.
    produced_ = produced - consumed_ <= ring_.capacity() ? produced : consumed_;
    ring_.prefetch_first(consumed_, produced_);
    return produced_ - consumed_;
}

bool ReceiveQueue::take(ReceiveRequest& request) {
    if (consumed_ == produced_ && posted() == 0) return false;

    ring_.prefetch_to_read(consumed_ + 1, produced_);
    const uint8_t* slot = ring_.slot(consumed_);
    const uint32_t room = (ring_.stride() - sizeof request.wqe) / sizeof(ibv_sge);
    copy_out(request.wqe, slot);
    request.wqe.sge_count = std::min({request.wqe.sge_count, room, abi::kMaxSges});
    for (uint32_t i = 0; i < request.wqe.sge_count; ++i)
        copy_out(request.sges[i], slot + sizeof request.wqe + i * sizeof(ibv_sge));
    ring_.header().consumed.store(++consumed_, std::memory_order_release);

    if (produced_ - consumed_ < limit && posted() < limit) {
        limit = 0;
        raise(IBV_EVENT_SRQ_LIMIT_REACHED);
    }
    return true;
}

void ReceiveQueue::move_to(abi::Ring ring) {
    posted();
    for (uint32_t index = consumed_; index != produced_; ++index)
        std::memcpy(ring.slot(index), ring_.slot(index), ring.stride());
    ring.header().consumed = consumed_;
    ring.header().produced = produced_;
    ring_ = ring;
}

void ReceiveQueue::reset() {
    if (!ring_) return;
    ring_.header().consumed = produced_ = consumed_ = ring_.header().produced;
    ring_.header().doorbell_wanted = 0;
}

}  // namespace uroce::transport
