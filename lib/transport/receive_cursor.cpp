#include "transport/receive_cursor.hpp"

#include <algorithm>
#include <utility>

namespace uroce::transport {

bool ReceiveCursor::choose_queue(const Arrival& arrival) {
    if (!arrival.info.has(wire::kXrceth)) return true;
    if (arrival.info.has(wire::kFirst)) xrc_srq_number_ = arrival.packet.headers.srq_number;
    return xrc_srq() != nullptr;
}

// Looked up at each use, because its program may destroy it in the middle of a message.
ReceiveQueue* ReceiveCursor::xrc_srq() const {
    if (!qp_.setup.xrc_domain) return nullptr;
    ReceiveQueue* srq = qp_.env.tables.srqs.find(xrc_srq_number_);
    return srq && srq->xrc_domain == qp_.setup.xrc_domain ? srq : nullptr;
}

transport::Accessor ReceiveCursor::accessor() const {
    const ReceiveQueue* srq = xrc_srq();
    return {srq ? srq->pd : qp_.setup.pd, qp_.setup.number};
}

CompletionQueue* ReceiveCursor::cq() const {
    const ReceiveQueue* srq = xrc_srq();
    return srq ? srq->xrc_cq : qp_.setup.receive_cq;
}

bool ReceiveCursor::begin() {
    filled_ = 0;
    if (holding_) return true;
    ReceiveQueue* srq = qp_.setup.srq ? qp_.setup.srq : xrc_srq();
    ReceiveQueue& queue = srq ? *srq : own_queue_;
    owner_ = {queue.pd, qp_.setup.number};
    holding_ = queue.take(request_);
    if (!holding_) ++qp_.env.counters[Counter::out_of_buffer];
    return holding_;
}

bool ReceiveCursor::scatter_to_cqe(wire::Bytes message, abi::Cqe& completion) {
    const size_t size = message.size();
    const ibv_sge& sge = request_.sges[0];
    if (size > sizeof completion.payload || request_.wqe.sge_count == 0 || size > sge.length)
        return false;
    const Translation to =
        qp_.env.tables.keys.translate(owner_, sge.lkey, sge.addr, size, IBV_ACCESS_LOCAL_WRITE);
    if (!to || !to.key->scatters_to_cqe()) return false;
    completion.flags = abi::kCqeInlineScatter;
    completion.target = {to.address.value, to.key->number};
    std::ranges::copy(message, completion.payload);
    filled_ = size;
    return true;
}

ibv_wc_status ReceiveCursor::append(wire::Bytes bytes, const dma::Tag& tag) {
    if (bytes.size() > wire::kMaxMessage - filled_) return IBV_WC_LOC_LEN_ERR;
    Environment& env = qp_.env;
    const uint32_t offset = std::exchange(filled_, filled_ + bytes.size());
    return request_.sge_list().walk(
        env.tables.keys, owner_, IBV_ACCESS_LOCAL_WRITE, offset, bytes.size(),
        [&](const Translation& to, uint32_t at, uint32_t piece) {
            env.dma_writes.write(to.address, bytes.subspan(at, piece), tag);
        });
}

void ReceiveCursor::complete(const Arrival& arrival, abi::Cqe& completion) {
    const wire::Packet& packet = arrival.packet;
    const wire::Ethernet& ethernet = packet.envelope.ethernet;
    completion.wr_id = request_.wqe.wr_id;
    completion.byte_len += filled_;
    if (arrival.info.has(wire::kImmediate)) {
        completion.wc_flags |= IBV_WC_WITH_IMM;
        completion.immediate = packet.headers.immediate;
    }
    if (!arrival.info.has(wire::kDeth)) completion.source_qpn = qp_.attributes.dest_qp_num;
    completion.gid_index = arrival.gid_index;
    completion.network_type = static_cast<uint8_t>(packet.envelope.network);
    completion.priority = ethernet.priority;
    completion.vlan = ethernet.vlan.value();
    wire::store_raw(completion.source_mac, ethernet.source);

    holding_ = false;
    CompletionQueue* queue = cq();
    abi::Cqe* entry = queue ? qp_.complete(*queue, completion, packet.headers.solicited) : nullptr;
    if (entry) qp_.env.pending_receives.push_back({this, queue, entry});
}

void ReceiveCursor::fail(ibv_wc_status status) {
    CompletionQueue* queue = cq();
    if (!std::exchange(holding_, false) || !queue) return;
    ++qp_.env.counters[Counter::resp_cqe_error];
    abi::Cqe completion{.wr_id = request_.wqe.wr_id,
                        .status = static_cast<uint8_t>(status),
                        .opcode = IBV_WC_RECV,
                        .vlan = wire::VlanId::kUntagged};
    qp_.complete(*queue, completion, true);
}

void ReceiveCursor::fail_from(uint16_t position, ibv_wc_status status) {
    Environment& env = qp_.env;
    for (const PendingReceive& pending : std::span(env.pending_receives).subspan(position)) {
        if (pending.cursor != this) continue;
        ++env.counters[Counter::resp_cqe_error];
        env.completions.revise(*pending.queue, *pending.entry,
                               std::exchange(status, IBV_WC_WR_FLUSH_ERR));
    }
    fail(status);
}

void ReceiveCursor::flush() {
    fail(IBV_WC_WR_FLUSH_ERR);
    for (uint32_t left = own_queue_.posted(); left > 0; --left) {
        holding_ = own_queue_.take(request_);
        fail(IBV_WC_WR_FLUSH_ERR);
    }
    if (qp_.setup.srq && !std::exchange(last_wqe_reported_, true)) {
        // The event promises that no completion follows it.
        qp_.env.completions.publish();
        qp_.setup.raise(IBV_EVENT_QP_LAST_WQE_REACHED);
    }
}

void ReceiveCursor::reset() {
    holding_ = last_wqe_reported_ = false;
    own_queue_.reset();
}

}  // namespace uroce::transport
