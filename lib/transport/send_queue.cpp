#include "transport/send_queue.hpp"

#include <algorithm>

namespace uroce::transport {

SendQueue::SendQueue(abi::Ring ring)
    : ring_(ring), requests_(std::min(ring.capacity(), kMostInProgress)) {
    reset();
}

bool SendQueue::look_for_new() {
    const uint32_t produced = ring_.header().produced.load();
    corrupt_ |= produced - fetched_ > ring_.capacity();
    if (!corrupt_) produced_ = produced;
    ring_.prefetch_first(fetched_, produced_);
    return fetched_ != produced_;
}

ibv_wc_status SendQueue::fetch(wire::Service service) {
    Request& request = (*this)[fetched_];
    const abi::SendWqe& wqe = request.wqe;
    copy_out(request.wqe, ring_.slot(fetched_++));
    ring_.prefetch_to_read(fetched_, produced_);
    request.opcode = &abi::wr_opcode(wqe.opcode);

    const size_t inline_size = wqe.flags & abi::kSendInline ? wqe.length : 0;
    if (!request.opcode->is_offered_by(service) || wqe.sge_count > abi::kMaxSges ||
        sizeof wqe + wqe.sge_count * sizeof(ibv_sge) + inline_size > ring_.stride())
        return IBV_WC_LOC_QP_OP_ERR;
    if (wire::is_on_one_word(request.opcode->kind) ? wqe.length != sizeof(uint64_t)
                                                   : wqe.length > wire::kMaxMessage)
        return IBV_WC_LOC_LEN_ERR;
    return IBV_WC_SUCCESS;
}

void SendQueue::reset() {
    corrupt_ = false;
    if (!ring_) return;
    produced_ = fetched_ = retired_ = ring_.header().produced;
    ring_.header().doorbell_wanted = 1;
}

}  // namespace uroce::transport
