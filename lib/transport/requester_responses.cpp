// The requester's side of RC's reliability: acknowledgements, response data, NAKs and timers.
#include <algorithm>

#include "transport/explain.hpp"
#include "transport/requester.hpp"

namespace uroce::transport {
namespace {

using wire::Kind;
using wire::Syndrome;

constexpr uint8_t kUnlimitedRnrRetries = 7;  // by the specification
// 16.8 ms. A peer in software can stall for longer than any shorter timeout.
constexpr uint8_t kShortestTimeout = 12;

ibv_wc_status status_of(Syndrome nak) {
    switch (nak) {
    case Syndrome::invalid_request: return IBV_WC_REM_INV_REQ_ERR;
    case Syndrome::remote_access_error: return IBV_WC_REM_ACCESS_ERR;
    case Syndrome::remote_operational_error: return IBV_WC_REM_OP_ERR;
    default: return IBV_WC_BAD_RESP_ERR;
    }
}

}  // namespace

void Requester::receive(const wire::Packet& response, const wire::OpcodeInfo& info) {
    const wire::Headers& headers = response.headers;
    // A sequence NAK names the PSN that its sender expects, which may be one past our last.
    const bool acknowledges_all = info.kind == Kind::acknowledge && headers.psn == unsent_psn_ &&
                                  headers.syndrome == Syndrome::sequence_error;
    if (!in_flight(headers.psn) && !acknowledges_all) {
        // A late duplicate can make the peer replay a long READ before it gets to our request.
        if (info.kind == Kind::read_response) retries_left_ = qp_.attributes.retry_cnt;
        qp_.drop(Counter::rx_drop_stale_response, response);
    } else if (info.kind == Kind::acknowledge) {
        on_acknowledge(headers);
    } else {
        on_data(response, info);
    }
}

// By the specification, a response implies an ACK of all that came before it. That stops, with
// false, at a READ or atomic, whose own response has its data. It passes a FLUSH, since Soft-RoCE
// never answers one a second time.
bool Requester::acknowledge_before(wire::Psn end) {
    while (unacked_psn_ != end) {
        const Request& oldest = queue_[acked_];
        if (oldest.opcode->scatters) return false;
        advance(std::min(oldest.end_psn().since(unacked_psn_), end.since(unacked_psn_)));
    }
    return true;
}

void Requester::advance(uint32_t psns) {
    const Request& oldest = queue_[acked_];
    const bool overtakes_cursor = cursor_psn_.since(unacked_psn_) < psns;
    if (requested_psn_.since(unacked_psn_) < psns) requested_psn_ = unacked_psn_ + psns;
    unacked_psn_ = unacked_psn_ + psns;
    if (unacked_psn_ == oldest.end_psn()) {
        reads_in_flight_ -= oldest.opcode->awaits_response();
        ++acked_;
    }
    if (overtakes_cursor) go_back();

    window_ = std::min(window_ + 1, qp_.pacer.is_active()
                                        ? kFirstWindow
                                        : kMostBytesInFlight / std::max(qp_.mtu().bytes(), 1024U));
    recovering_ = rnr_wait_ = false;
    refill_retries();
    restart_timer();
}

void Requester::on_acknowledge(const wire::Headers& headers) {
    const Syndrome syndrome = headers.syndrome;
    const bool nothing_missed = acknowledge_before(headers.psn + (wire::is_ack(syndrome) ? 1 : 0));
    if (syndrome == Syndrome::sequence_error) {
        if (packets_in_flight() > 0) on_loss(Counter::packet_seq_err);
    } else if (wire::is_rnr(syndrome)) {
        on_rnr_nak(syndrome);
    } else if (!wire::is_ack(syndrome)) {
        explain::nak_received(qp_, abort_at(headers.psn, status_of(syndrome)), syndrome);
    } else if (!nothing_missed) {
        on_loss(Counter::implied_nak_seq_err);
    }
}

void Requester::on_data(const wire::Packet& response, const wire::OpcodeInfo& info) {
    const wire::Psn psn = response.headers.psn;
    if (!acknowledge_before(psn)) return on_loss(Counter::implied_nak_seq_err);

    Request& request = queue_[acked_];
    const uint32_t packet = psn.since(request.first_psn);
    const uint32_t offset = packet * qp_.mtu().bytes();
    const bool last = packet + 1 == request.packets;
    wire::Bytes data = response.payload;
    if (info.kind == Kind::atomic_acknowledge) {
        request.atomic_result = response.headers.original;
        data = {reinterpret_cast<const uint8_t*>(&request.atomic_result), sizeof(uint64_t)};
    }
    // First is not checked: responders differ on how a repeated READ starts.
    if (info.kind != wire::describe(request.opcode->kind).response ||
        info.has(wire::kLast) != last ||
        data.size() != (last ? request.bytes_in_sges() - offset : qp_.mtu().bytes()))
        return explain::bad_response(qp_, abort_at(psn, IBV_WC_BAD_RESP_ERR), response);

    Environment& env = qp_.env;
    const dma::Tag tag{this, acked_, 0, kScatter};
    const ibv_wc_status status = queue_.sge_list(acked_).walk(
        env.tables.keys, qp_.accessor(), IBV_ACCESS_LOCAL_WRITE, offset, data.size(),
        [&](const Translation& to, uint32_t at, uint32_t piece) {
            env.dma_writes.write(to.address, data.subspan(at, piece), tag);
        });
    if (status != IBV_WC_SUCCESS)
        return explain::bad_buffer(qp_, abort_at(psn, status), queue_.sge_list(acked_));
    advance(1);
}

void Requester::on_rnr_nak(Syndrome syndrome) {
    if (rnr_wait_) return;
    ++qp_.env.counters[Counter::rcvd_rnr_err];
    if (qp_.attributes.rnr_retry != kUnlimitedRnrRetries) {
        if (rnr_retries_left_ == 0)
            return explain::rnr_retries_exceeded(qp_,
                                                 abort_at(unacked_psn_, IBV_WC_RNR_RETRY_EXC_ERR));
        --rnr_retries_left_;
    }
    explain::resending(qp_, Counter::rcvd_rnr_err, unacked_psn_);
    go_back();
    retries_left_ = qp_.attributes.retry_cnt;
    recovering_ = rnr_wait_ = true;
    deadline_ = qp_.env.now + wire::rnr_delay_from_code(wire::rnr_delay_code(syndrome));
}

// One loss shows itself in many packets, and gets one resend.
void Requester::on_loss(Counter reason) {
    if (!recovering_) retry(reason);
}

void Requester::on_deadline() {
    deadline_ = kNever;
    if (std::exchange(rnr_wait_, false)) return;
    retry(Counter::local_ack_timeout_err);
}

void Requester::retry(Counter reason) {
    ++qp_.env.counters[reason];
    if (retries_left_ > 0) {
        --retries_left_;
        explain::resending(qp_, reason, unacked_psn_);
    } else if (qp_.attributes.path_mig_state == IBV_MIG_ARMED) {
        explain::failing_over(qp_);
        qp_.migrate();
        refill_retries();
    } else {
        return explain::retries_exceeded(qp_, abort_at(unacked_psn_, IBV_WC_RETRY_EXC_ERR));
    }
    go_back();
    recovering_ = true;
    window_ = std::max(window_ / 2, kNarrowestWindow);
    // The resent packets start the timer again.
    deadline_ = kNever;
}

const Request& Requester::abort_at(wire::Psn psn, ibv_wc_status status) {
    uint32_t index = acked_;
    while (psn.since(queue_[index].first_psn) >= queue_[index].packets) ++index;
    fail(index, status);
    qp_.set_state(IBV_QPS_ERR);
    return queue_[index];
}

void Requester::go_back() {
    cursor_ = acked_;
    requested_psn_ = cursor_psn_ = unacked_psn_;
}

void Requester::refill_retries() {
    retries_left_ = qp_.attributes.retry_cnt;
    rnr_retries_left_ = qp_.attributes.rnr_retry;
}

// Packets that asked for no answer get none, and among many busy QPs the next turn may be far off.
void Requester::restart_timer() {
    const uint8_t code = qp_.attributes.timeout;
    deadline_ = code == 0 || requested_psn_ == unacked_psn_
                    ? kNever
                    : qp_.env.now + wire::timeout_from_code(std::max(code, kShortestTimeout));
}

}  // namespace uroce::transport
