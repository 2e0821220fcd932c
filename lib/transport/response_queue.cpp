#include "transport/response_queue.hpp"

#include <algorithm>
#include <bit>

#include "base/best_effort.hpp"
#include "transport/explain.hpp"

namespace uroce::transport {

using wire::Operation;

void ResponseQueue::reset(uint32_t depth) {
    resources_.clear();
    flushes_.clear();
    added_ = remembered_ = oldest_due_ = 0;
    syndrome_.reset();
    deepen(depth);
}

// Rounds up as hardware and Soft-RoCE do, since their requesters count on it.
void ResponseQueue::deepen(uint32_t depth) {
    if (depth <= resources_.size()) return;
    std::vector<ResponderResource> deeper(std::bit_ceil(depth));
    for (uint32_t index = oldest(); index != added_; ++index)
        deeper[index & (deeper.size() - 1)] = at(index);
    flushes_.reserve(deeper.size() + 1);
    resources_ = std::move(deeper);
}

ResponderResource* ResponseQueue::add() {
    if (remembered_ < resources_.size()) {
        ++remembered_;
    } else if (resources_.empty() || !at(oldest()).sent_whole) {
        return nullptr;
    } else {
        // The peer has moved on, so it no longer needs a repeat that it asked for.
        at(oldest()).cancel();
        skip_sent();
    }
    imply_acknowledgement();
    return &(at(added_++) = {});
}

// A new response acknowledges everything before it.
void ResponseQueue::imply_acknowledgement() {
    if (syndrome_ == wire::Syndrome::ack) syndrome_.reset();
}

bool ResponseQueue::add_flush(FlushResponse response) {
    if (resources_.empty()) return false;
    imply_acknowledgement();
    repeat_flush(response);
    return true;
}

void ResponseQueue::repeat_flush(FlushResponse response) {
    const auto later = std::ranges::find_if(
        flushes_, [&](const FlushResponse& due) { return !due.psn.before(response.psn); });
    if (resources_.empty() || (later != flushes_.end() && later->psn == response.psn)) return;
    flushes_.insert(later, response);
    // The oldest is a stale duplicate, or else the peer is Soft-RoCE, for which any later response
    // completes a FLUSH.
    if (flushes_.size() > resources_.size()) flushes_.erase(flushes_.begin());
}

bool ResponseQueue::repeat(const wire::Headers& duplicate, wire::Kind kind) {
    for (uint32_t index = added_; index-- != oldest();) {
        ResponderResource& resource = at(index);
        const uint32_t packet = duplicate.psn.since(resource.first_psn);
        if (packet >= resource.packets) continue;

        const uint32_t offset = packet * qp_.mtu().bytes();
        if (kind != resource.kind) return false;
        if (kind == wire::Kind::read &&
            (duplicate.rkey != resource.rkey || duplicate.address != resource.address + offset ||
             duplicate.length > resource.length - offset))
            return false;
        const uint32_t length = kind == wire::Kind::read ? offset + duplicate.length : 0;
        // What is still due stays due: this duplicate may be a stale one.
        resource.due_length = resource.is_due() ? std::max(resource.due_length, length) : length;
        if (!resource.is_due() || packet <= resource.next) resource.start = resource.next = packet;
        resource.end = qp_.mtu().packets(resource.due_length);
        if (added_ - index > added_ - oldest_due_) oldest_due_ = index;
        skip_sent();
        return true;
    }
    return false;
}

void ResponseQueue::cancel_from(wire::Psn psn) {
    std::erase_if(flushes_, [&](const FlushResponse& due) { return !due.psn.before(psn); });
    for (uint32_t index = oldest_due_; index != added_; ++index) {
        ResponderResource& resource = at(index);
        if (!(resource.first_psn + resource.packets - 1).before(psn)) resource.cancel();
    }
    skip_sent();
}

void ResponseQueue::skip_sent() {
    while (resources_due() && !at(oldest_due_).is_due()) ++oldest_due_;
}

bool ResponseQueue::flush_is_next() {
    return !flushes_.empty() &&
           (!resources_due() || flushes_.front().psn.before(at(oldest_due_).first_psn));
}

bool ResponseQueue::read_is_next() {
    return !flush_is_next() && at(oldest_due_).kind == wire::Kind::read;
}

void ResponseQueue::note_sent(ResponderResource& resource) {
    resource.sent_whole |= ++resource.next == resource.packets;
    skip_sent();
}

std::optional<wire::Psn> ResponseQueue::send_responses(unsigned quantum) {
    for (; quantum > 0 && responses_due() && qp_.env.can_send(); --quantum) {
        if (!read_is_next()) {
            qp_.send(qp_.path, take_response_without_payload(), 0, this);
            continue;
        }
        ResponderResource& resource = at(oldest_due_);
        if (!send_read_response(resource)) return resource.first_psn + resource.next;
        note_sent(resource);
    }
    return std::nullopt;
}

wire::Headers ResponseQueue::response_headers(Operation operation, wire::Psn psn,
                                              uint32_t msn) const {
    wire::Headers headers = qp_.headers(operation, psn);
    headers.syndrome = wire::Syndrome::ack;
    headers.msn = msn;
    return headers;
}

bool ResponseQueue::send_read_response(ResponderResource& resource) {
    Environment& env = qp_.env;
    const bool first = resource.next == resource.start;
    const bool last = resource.next + 1 == resource.end;
    const uint32_t offset = resource.next * qp_.mtu().bytes();
    const uint32_t size = last ? resource.due_length - offset : qp_.mtu().bytes();
    const Translation from =
        env.tables.keys.translate({resource.pd, qp_.setup.number}, resource.rkey,
                                  resource.address + offset, size, IBV_ACCESS_REMOTE_READ);
    if (size > 0 && !from) {
        explain::revoked_read(
            qp_, {resource.kind, resource.rkey, resource.address, resource.length}, resource.pd);
        return false;
    }

    Operation operation = last ? Operation::read_response_last : Operation::read_response_middle;
    if (first) operation = last ? Operation::read_response_only : Operation::read_response_first;
    const wire::Headers headers =
        response_headers(operation, resource.first_psn + resource.next, resource.msn);
    const dma::Tag tag{&reader_, headers.psn.value(), env.frames.size(), purpose_};
    const wire::MutableBytes payload = qp_.send(qp_.path, headers, size, this);
    if (size > 0) env.dma_reads.read(from.address, payload, tag);
    return true;
}

wire::Headers ResponseQueue::take_response_without_payload() {
    if (flush_is_next()) {
        const auto [psn, msn] = flushes_.front();
        flushes_.erase(flushes_.begin());
        return response_headers(Operation::read_response_only, psn, msn);
    }
    ResponderResource& resource = at(oldest_due_);
    const bool is_atomic = resource.kind == wire::Kind::atomic;
    wire::Headers headers =
        response_headers(is_atomic ? Operation::atomic_acknowledge : Operation::read_response_only,
                         resource.first_psn, resource.msn);
    headers.original = resource.atomic.original;
    note_sent(resource);
    return headers;
}

void ResponseQueue::send_acknowledgement(wire::Psn acknowledged, wire::Psn expected, uint32_t msn) {
    if (!syndrome_ || responses_due() || !qp_.env.can_send()) return;
    qp_.send(qp_.path, take_acknowledgement(acknowledged, expected, msn), 0, this);
}

void ResponseQueue::hand_over_to_engine(wire::Psn acknowledged, wire::Psn expected, uint32_t msn) {
    best_effort([&] {
        std::deque<OwedResponse>& owed = qp_.env.owed_responses;
        while (responses_due() && !read_is_next())
            owed.push_back({qp_.path, take_response_without_payload()});
        if (syndrome_ && !responses_due())
            owed.push_back({qp_.path, take_acknowledgement(acknowledged, expected, msn)});
    });
}

wire::Headers ResponseQueue::take_acknowledgement(wire::Psn acknowledged, wire::Psn expected,
                                                  uint32_t msn) {
    wire::Headers headers =
        qp_.headers(Operation::acknowledge, wire::is_ack(*syndrome_) ? acknowledged : expected);
    headers.syndrome = *std::exchange(syndrome_, std::nullopt);
    headers.msn = msn;
    if (wire::is_rnr(headers.syndrome)) ++qp_.env.counters[Counter::send_rnr_err];
    return headers;
}

}  // namespace uroce::transport
