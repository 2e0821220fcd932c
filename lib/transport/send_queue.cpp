#include "transport/send_queue.hpp"

#include <algorithm>
#include <array>

namespace uroce::transport {
namespace {

constexpr auto kVerbs = [] {
    using enum wire::Operation;
    using wire::Kind;
    std::array<Verb, IBV_WR_SEND_WITH_INV + 1> verbs;
    verbs[IBV_WR_SEND] = {IBV_WC_SEND, Kind::send, send_only, send_first, send_middle, send_last};
    verbs[IBV_WR_SEND_WITH_IMM] = {IBV_WC_SEND, Kind::send,  send_only_immediate,
                                   send_first,  send_middle, send_last_immediate};
    verbs[IBV_WR_SEND_WITH_INV] = {IBV_WC_SEND, Kind::send,  send_only_invalidate,
                                   send_first,  send_middle, send_last_invalidate};
    verbs[IBV_WR_RDMA_WRITE] = {IBV_WC_RDMA_WRITE, Kind::write,  write_only,
                                write_first,       write_middle, write_last};
    verbs[IBV_WR_RDMA_WRITE_WITH_IMM] = {IBV_WC_RDMA_WRITE, Kind::write,  write_only_immediate,
                                         write_first,       write_middle, write_last_immediate};
    verbs[IBV_WR_RDMA_READ] = {IBV_WC_RDMA_READ, Kind::read, read_request};
    verbs[IBV_WR_ATOMIC_CMP_AND_SWP] = {IBV_WC_COMP_SWAP, Kind::atomic, compare_swap};
    verbs[IBV_WR_ATOMIC_FETCH_AND_ADD] = {IBV_WC_FETCH_ADD, Kind::atomic, fetch_add};
    verbs[IBV_WR_LOCAL_INV] = {IBV_WC_LOCAL_INV};
    verbs[IBV_WR_BIND_MW] = {IBV_WC_BIND_MW};
    return verbs;
}();

}  // namespace

bool SendQueue::offers(wire::Service service, uint8_t opcode) {
    if (opcode >= kVerbs.size()) return false;
    const Verb& verb = kVerbs[opcode];
    if (verb.is_local()) return service != wire::Service::ud;
    return wire::describe(wire::opcode(service, verb.only)).kind == verb.kind;
}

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
    request.verb = &kVerbs[wqe.opcode < kVerbs.size() ? wqe.opcode : 0];

    const size_t carried = wqe.flags & abi::kSendInline ? wqe.length : 0;
    if (!offers(service, wqe.opcode) || wqe.sge_count > abi::kMaxSges ||
        sizeof wqe + wqe.sge_count * sizeof(ibv_sge) + carried > ring_.stride())
        return IBV_WC_LOC_QP_OP_ERR;
    if (wqe.length > wire::kMaxMessage ||
        (request.verb->kind == wire::Kind::atomic && wqe.length != sizeof(uint64_t)))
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
