#include "transport/response_queue.hpp"

#include <algorithm>
#include <bit>

#include "base/best_effort.hpp"
#include "transport/explain.hpp"

namespace uroce::transport {

using wire::Operation;

void ResponseQueue::reset(uint32_t depth) {
    answers_.clear();
    added_ = remembered_ = oldest_due_ = 0;
    syndrome_.reset();
    deepen(depth);
}

// Rounds up as hardware and Soft-RoCE do, since their requesters count on it.
void ResponseQueue::deepen(uint32_t depth) {
    if (depth <= answers_.size()) return;
    std::vector<ResponderResource> deeper(std::bit_ceil(depth));
    for (uint32_t index = oldest(); index != added_; ++index)
        deeper[index & (deeper.size() - 1)] = at(index);
    answers_ = std::move(deeper);
}

ResponderResource* ResponseQueue::add() {
    if (remembered_ < answers_.size()) {
        ++remembered_;
    } else if (answers_.empty() || !at(oldest()).sent_whole) {
        return nullptr;
    } else {
        // The peer has moved on, so it no longer needs a repeat that it asked for.
        at(oldest()).cancel();
        skip_sent();
    }
    // The answer acknowledges everything before it.
    if (syndrome_ == wire::Syndrome::ack) syndrome_.reset();
    return &(at(added_++) = {});
}

bool ResponseQueue::repeat(const wire::Headers& duplicate, wire::Kind kind) {
    for (uint32_t index = added_; index-- != oldest();) {
        ResponderResource& answer = at(index);
        const uint32_t packet = duplicate.psn.since(answer.first_psn);
        if (packet >= answer.packets) continue;

        const uint32_t offset = packet * qp_.mtu().bytes();
        if (kind != answer.kind) return false;
        if (kind == wire::Kind::read &&
            (duplicate.rkey != answer.rkey || duplicate.address != answer.address + offset ||
             duplicate.length > answer.length - offset))
            return false;
        const uint32_t length = kind == wire::Kind::read ? offset + duplicate.length : 0;
        // What is still due stays due: this duplicate may be a stale one.
        answer.due_length = answer.is_due() ? std::max(answer.due_length, length) : length;
        if (!answer.is_due() || packet <= answer.next) answer.start = answer.next = packet;
        answer.end = qp_.mtu().packets(answer.due_length);
        if (added_ - index > added_ - oldest_due_) oldest_due_ = index;
        skip_sent();
        return true;
    }
    return false;
}

void ResponseQueue::cancel_from(wire::Psn psn) {
    for (uint32_t index = oldest_due_; index != added_; ++index) {
        ResponderResource& answer = at(index);
        if (!(answer.first_psn + answer.packets - 1).before(psn)) answer.cancel();
    }
    skip_sent();
}

void ResponseQueue::skip_sent() {
    while (answers_due() && !at(oldest_due_).is_due()) ++oldest_due_;
}

std::optional<wire::Psn> ResponseQueue::send_answers(unsigned quantum) {
    for (; quantum > 0 && answers_due() && qp_.env.can_send(); --quantum) {
        ResponderResource& answer = at(oldest_due_);
        if (answer.kind == wire::Kind::atomic) {
            send_atomic_response(answer);
        } else if (!send_read_response(answer)) {
            return answer.first_psn + answer.next;
        }
        answer.sent_whole |= ++answer.next == answer.packets;
        skip_sent();
    }
    return std::nullopt;
}

bool ResponseQueue::send_read_response(ResponderResource& answer) {
    Environment& env = qp_.env;
    const bool first = answer.next == answer.start;
    const bool last = answer.next + 1 == answer.end;
    const uint32_t offset = answer.next * qp_.mtu().bytes();
    const uint32_t size = last ? answer.due_length - offset : qp_.mtu().bytes();
    const Translation from =
        env.tables.keys.translate({answer.pd, qp_.setup.number}, answer.rkey,
                                  answer.address + offset, size, IBV_ACCESS_REMOTE_READ);
    if (size > 0 && !from) {
        explain::revoked_read(qp_, {answer.kind, answer.rkey, answer.address, answer.length},
                              answer.pd);
        return false;
    }

    Operation operation = last ? Operation::read_response_last : Operation::read_response_middle;
    if (first) operation = last ? Operation::read_response_only : Operation::read_response_first;
    wire::Headers headers = qp_.headers(operation, answer.first_psn + answer.next);
    headers.syndrome = wire::Syndrome::ack;
    headers.msn = answer.msn;
    const dma::Tag tag{&reader_, headers.psn.value(), env.frames.size(), purpose_};
    const wire::MutableBytes payload = qp_.send(qp_.path, headers, size, this);
    if (size == 0) return true;
    env.dma.read(from.place, payload, tag);
    // Once a window's invalidation has completed, nothing may be read through it.
    env.must_gather_first |= from.key->is_window();
    return true;
}

void ResponseQueue::send_atomic_response(const ResponderResource& answer) {
    wire::Headers headers = qp_.headers(Operation::atomic_acknowledge, answer.first_psn);
    headers.syndrome = wire::Syndrome::ack;
    headers.msn = answer.msn;
    headers.original = answer.atomic.original;
    qp_.send(qp_.path, headers, 0, this);
}

void ResponseQueue::send_acknowledgement(wire::Psn acknowledged, wire::Psn expected, uint32_t msn) {
    if (!syndrome_ || answers_due() || !qp_.env.can_send()) return;
    qp_.send(qp_.path, take_acknowledgement(acknowledged, expected, msn), 0, this);
}

void ResponseQueue::hand_over_acknowledgement(wire::Psn acknowledged, wire::Psn expected,
                                              uint32_t msn) {
    if (!syndrome_ || answers_due()) return;
    best_effort([&] {
        qp_.env.owed_acknowledgements.push_back(
            {qp_.path, take_acknowledgement(acknowledged, expected, msn)});
    });
}

wire::Headers ResponseQueue::take_acknowledgement(wire::Psn acknowledged, wire::Psn expected,
                                                  uint32_t msn) {
    wire::Headers headers =
        qp_.headers(Operation::acknowledge, wire::is_ack(*syndrome_) ? acknowledged : expected);
    headers.syndrome = *std::exchange(syndrome_, std::nullopt);
    headers.msn = msn;
    return headers;
}

}  // namespace uroce::transport
