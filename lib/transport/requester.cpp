#include "transport/requester.hpp"

#include <algorithm>
#include <cstring>

#include "transport/explain.hpp"

namespace uroce::transport {

using wire::Kind;
using wire::Service;

void Requester::start(wire::Psn first) {
    unassigned_psn_ = first;
    resume();
}

void Requester::resume() {
    refill_retries();
    if (!is_drained()) return;
    acked_ = cursor_ = queue_.fetched();
    unacked_psn_ = requested_psn_ = cursor_psn_ = unsent_psn_ = unassigned_psn_;
    window_ = kFirstWindow;
    reads_in_flight_ = 0;
    recovering_ = rnr_wait_ = window_changed_ = false;
    deadline_ = kNever;
    failure_.reset();
}

void Requester::reset() {
    queue_.reset();
    start({});
}

bool Requester::has_work() {
    if (!may_send()) return false;
    if (cursor_ != queue_.fetched()) return !must_wait(queue_[cursor_]);
    // complete_finished reports a corrupt queue, so that counts as work.
    return qp_.state() == IBV_QPS_RTS && queue_.has_room() &&
           (queue_.has_new() || queue_.is_corrupt());
}

bool Requester::transmit(unsigned quantum) {
    for (; quantum > 0 && qp_.env.can_send(); --quantum) {
        if (!has_work()) return false;
        if (cursor_ == queue_.fetched() && (!fetch() || must_wait(queue_[cursor_]))) return false;

        const Request& request = queue_[cursor_];
        if (request.opcode->is_local) {
            run_local(request);
        } else if (request.opcode->awaits_response()) {
            send_awaiting_response(request);
        } else if (qp_.service == Service::ud) {
            send_datagram(request);
        } else {
            send_data(request);
        }
    }
    return true;
}

bool Requester::may_send() {
    const ibv_qp_state state = qp_.state();
    if (state != IBV_QPS_RTS && state != IBV_QPS_SQD) return false;
    if (failure_ && static_cast<int32_t>(cursor_ - failure_->index) >= 0) return false;
    return !rnr_wait_ && cursor_psn_.since(unacked_psn_) < window_;
}

bool Requester::fetch() {
    if (queue_.is_corrupt()) return false;
    const ibv_wc_status status = queue_.fetch(qp_.service);
    Request& request = queue_[cursor_];
    request.first_psn = unassigned_psn_;
    request.packets = 0;
    if (status != IBV_WC_SUCCESS) {
        explain::bad_request(qp_, request, status);
        fail(cursor_, status);
        return false;
    }
    if (!request.opcode->is_local)
        request.packets =
            qp_.service == Service::ud ? 1 : qp_.mtu().packets(request.bytes_in_sges());
    unassigned_psn_ = request.end_psn();
    return true;
}

bool Requester::must_wait(const Request& request) const {
    // Binding or invalidating must not overtake a request that may be sent again.
    if (request.opcode->is_local) return acked_ != cursor_;
    if (request.first_psn != unsent_psn_) return false;
    // By the specification, a fence waits for earlier READs and atomics, and for nothing else.
    if ((request.wqe.flags & abi::kSendFence) && reads_in_flight_ > 0) return true;
    if (!request.opcode->awaits_response()) return false;
    // Past half of all PSNs, the responder would take a resend for a request from the future.
    return reads_in_flight_ >= std::max<uint32_t>(qp_.attributes.max_rd_atomic, 1) ||
           packets_in_flight() + request.packets > wire::Psn::kHalfRange;
}

// It is called again until the request has ended.
void Requester::run_local(const Request& request) {
    DmaGrace& grace = qp_.env.dma_grace;
    if (!window_changed_) {
        if (!change_window(request.wqe)) {
            explain::bad_local_operation(qp_, request);
            return fail(cursor_, IBV_WC_MW_BIND_ERR);
        }
        grace.begin();
    }
    window_changed_ = !grace.has_passed();
    if (!window_changed_) acked_ = ++cursor_;
}

bool Requester::change_window(const abi::SendWqe& wqe) const {
    const KeyTable& keys = qp_.env.tables.keys;
    if (wqe.opcode != IBV_WR_BIND_MW) return keys.invalidate(qp_.accessor(), wqe.immediate);
    return !binds_type_2_to_nothing(wqe) && keys.bind(qp_.accessor(), wqe.bind, wqe.immediate);
}

void Requester::send_data(const Request& request) {
    const abi::SendWqe& wqe = request.wqe;
    const uint32_t packet = cursor_psn_.since(request.first_psn);
    const uint32_t offset = packet * qp_.mtu().bytes();
    const bool last = packet + 1 == request.packets;

    wire::Headers headers = qp_.headers(request.opcode->operation(packet == 0, last), cursor_psn_);
    headers.solicited =
        last && (wqe.flags & abi::kSendSolicited) && wqe.opcode != IBV_WR_RDMA_WRITE;
    // A paced QP could take longer than its timeout to reach the next interval.
    headers.ack_requested =
        qp_.is_reliable() && (last || (packet + 1) % kAckInterval == 0 || qp_.pacer.is_active());
    headers.srq_number = wqe.srq_number;
    headers.immediate = wqe.immediate;
    headers.rkey = request.opcode->kind == Kind::write ? wqe.rdma.rkey : wqe.immediate;
    headers.address = wqe.rdma.address;
    headers.length = wqe.length;
    build_frame(qp_.path, headers, offset, last ? wqe.length - offset : qp_.mtu().bytes());
    note_sent(request, 1, headers.ack_requested);
}

void Requester::send_datagram(const Request& request) {
    // By the specification, a Q_Key with its top bit set stands for the QP's own.
    constexpr uint32_t kUseOwnQkey = 1U << 31;
    const abi::SendWqe& wqe = request.wqe;
    const DeviceTables& tables = qp_.env.tables;
    const AddressHandle* handle = tables.address_handles.find(wqe.datagram.ah_key);
    if (!handle || handle->process != qp_.setup.process)
        return reject_datagram(IBV_WC_LOC_QP_OP_ERR);
    if (handle->pd != qp_.setup.pd) explain::foreign_address_handle(qp_, request);
    if (wqe.length > tables.active_mtu.load(std::memory_order_relaxed).bytes())
        return reject_datagram(IBV_WC_LOC_LEN_ERR);

    wire::Headers headers = qp_.headers(request.opcode->only, cursor_psn_);
    headers.solicited = wqe.flags & abi::kSendSolicited;
    headers.destination_qp = wire::Qpn{wqe.datagram.qpn};
    headers.qkey = wqe.datagram.qkey & kUseOwnQkey ? qp_.attributes.qkey : wqe.datagram.qkey;
    headers.source_qp = wire::Qpn{qp_.setup.number};
    headers.immediate = wqe.immediate;
    build_frame(handle->path, headers, 0, wqe.length);
    note_sent(request, 1, false);
}

// A READ, an atomic, an ATOMIC WRITE or a FLUSH.
void Requester::send_awaiting_response(const Request& request) {
    const abi::SendWqe& wqe = request.wqe;
    // A READ that was partly answered asks only for the rest.
    const uint32_t answered = cursor_psn_.since(request.first_psn);
    const uint32_t offset = answered * qp_.mtu().bytes();

    wire::Headers headers = qp_.headers(request.opcode->only, cursor_psn_);
    headers.ack_requested = true;
    headers.srq_number = wqe.srq_number;
    headers.rkey = wqe.rdma.rkey;
    headers.address = wqe.rdma.address + offset;
    headers.length = wqe.length - offset;
    headers.swap_or_add = wqe.rdma.swap_or_add;
    headers.compare = wqe.rdma.compare;
    headers.feth = wqe.immediate;
    const size_t size = wire::describe(headers.opcode).has(wire::kPayload) ? sizeof(uint64_t) : 0;
    std::memcpy(qp_.send(qp_.path, headers, size, this).data(), &wqe.rdma.swap_or_add, size);
    if (cursor_psn_ == unsent_psn_) ++reads_in_flight_;
    note_sent(request, request.packets - answered, true);
}

// Builds a frame for part of the request at the cursor, and asks for the DMA read of its payload.
void Requester::build_frame(const addressing::Path& path, const wire::Headers& headers,
                            uint32_t offset, uint32_t size) {
    Environment& env = qp_.env;
    const dma::Tag tag{this, cursor_, env.frames.size(), kGather};
    const wire::MutableBytes payload = qp_.send(path, headers, size, this);
    const ScatterList list = queue_.sge_list(cursor_);
    const bool is_inline = queue_[cursor_].wqe.flags & abi::kSendInline;
    if (is_inline) {
        std::memcpy(payload.data(), queue_.inline_data(cursor_) + offset, size);
        // The SGEs are there if the verbs library chose to inline. Their keys still must be valid.
        if (list.count == 0) return;
    }
    const ibv_wc_status status =
        list.walk(env.tables.keys, qp_.accessor(), 0, offset, size,
                  [&](const Translation& from, uint32_t at, uint32_t piece) {
                      if (!is_inline)
                          env.dma_reads.read(from.address, payload.subspan(at, piece), tag);
                  });
    if (status == IBV_WC_SUCCESS) return;
    env.frames.withdraw_from(tag.position);
    explain::bad_buffer(qp_, queue_[cursor_], list);
    fail(cursor_, status);
}

void Requester::note_sent(const Request& request, uint32_t psns, bool ack_requested) {
    const bool first_time = cursor_psn_ == unsent_psn_;
    cursor_psn_ = cursor_psn_ + psns;
    if (cursor_psn_ == request.end_psn()) ++cursor_;
    if (first_time) {
        unsent_psn_ = cursor_psn_;
    } else {
        ++qp_.env.counters[Counter::retransmitted_pkts];
        ++qp_.counters.retransmitted_pkts;
    }

    if (!qp_.is_reliable()) {
        unacked_psn_ = cursor_psn_;
        acked_ = cursor_;
    } else if (ack_requested) {
        requested_psn_ = cursor_psn_;
        if (deadline_ == kNever) restart_timer();
    }
}

void Requester::fail(uint32_t index, ibv_wc_status status) {
    if (!failure_ || static_cast<int32_t>(index - failure_->index) < 0) failure_ = {index, status};
}

void Requester::reject_datagram(ibv_wc_status status) {
    explain::bad_datagram(qp_, queue_[cursor_], status);
    fail(cursor_, status);
}

void Requester::copy_failed(const dma::Tag& tag) {
    if (tag.purpose == kGather) qp_.env.frames.withdraw_from(tag.position);
    tag.process_has_ended ? explain::memory_has_ended(qp_)
                          : explain::unmapped_buffer(qp_, queue_[tag.sequence]);
    fail(tag.sequence, IBV_WC_LOC_PROT_ERR);
}

void Requester::complete_finished() {
    const auto failure_is_next = [&] { return failure_ && failure_->index == queue_.retired(); };
    while (queue_.retired() != acked_ && !failure_is_next()) retire(IBV_WC_SUCCESS);

    if (queue_.is_corrupt()) qp_.break_down(QpContext::Breakdown::corrupt_send_queue);
    // By the specification, an unreliable QP goes on receiving after a send has failed.
    if (failure_is_next() && qp_.state() != IBV_QPS_ERR)
        qp_.set_state(qp_.is_reliable() ? IBV_QPS_ERR : IBV_QPS_SQE);
    if (qp_.state() == IBV_QPS_ERR || qp_.state() == IBV_QPS_SQE) flush();
}

void Requester::retire(ibv_wc_status status) {
    const uint32_t index = queue_.retired();
    const Request& request = queue_[index];
    queue_.retire();
    if (status != IBV_WC_SUCCESS) {
        ++qp_.env.counters[Counter::req_cqe_error];
    } else if (!qp_.setup.signal_all && !(request.wqe.flags & abi::kSendSignaled)) {
        return;
    }
    abi::Cqe completion{.wr_id = index,
                        .qp_cookie = qp_.setup.cookie,
                        .byte_len = request.wqe.length,
                        .status = static_cast<uint8_t>(status),
                        .opcode = static_cast<uint8_t>(request.opcode->completion),
                        .flags = abi::kCqeSend};
    qp_.complete(*qp_.setup.send_cq, completion, false);
}

void Requester::flush() {
    while (!is_drained()) {
        const bool failed = failure_ && failure_->index == queue_.retired();
        retire(failed ? failure_->status : IBV_WC_WR_FLUSH_ERR);
    }
    // One lap of the ring at most, however fast the program posts.
    for (uint32_t left = queue_.ring().capacity(); left > 0 && queue_.has_new(); --left) {
        queue_.fetch(qp_.service);
        retire(IBV_WC_WR_FLUSH_ERR);
    }
    resume();
}

}  // namespace uroce::transport
