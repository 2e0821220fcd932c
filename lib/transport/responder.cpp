#include "transport/responder.hpp"

#include <utility>

namespace uroce::transport {

using wire::Kind;
using wire::Service;
using wire::Syndrome;

void Responder::start(wire::Psn expected) {
    expected_psn_ = expected;
    last_data_psn_ = expected - 1;
    msn_ = 0;
    nak_outstanding_ = false;
    message_ = {};
    responses_.reset(qp_.attributes.max_dest_rd_atomic);
}

void Responder::reset() {
    receives_.reset();
    start({});
}

void Responder::receive(const Arrival& arrival) {
    if (qp_.is_reliable()) return receive_reliable(arrival);
    if (qp_.service == Service::uc) return receive_unreliable(arrival);
    receive_datagram(arrival);
}

void Responder::receive_reliable(const Arrival& arrival) {
    const wire::Headers& headers = arrival.packet.headers;
    if (headers.psn.before(expected_psn_)) return receive_duplicate(arrival);
    if (headers.psn != expected_psn_) {
        ++qp_.env.counters[Counter::out_of_sequence];
        ++qp_.counters.dropped_pkts;
        // By the specification, a gap gets one NAK, and the packets behind it are dropped silently.
        if (std::exchange(nak_outstanding_, true)) return;
        explain::out_of_sequence(qp_, arrival.packet, expected_psn_);
        return responses_.schedule_nak(Syndrome::sequence_error);
    }

    const Verdict verdict = execute(arrival);
    if (verdict != Verdict::accepted) count_drop(verdict, arrival);
    if (verdict == Verdict::no_receive) {
        nak_outstanding_ = true;
        return responses_.schedule_nak(wire::rnr_syndrome(qp_.attributes.min_rnr_timer));
    }
    // As on a ConnectX, a WRITE with an immediate uses up a receive even if its key is wrong.
    if (verdict == Verdict::access_denied && arrival.info.has(wire::kImmediate) &&
        receives_.begin())
        return nak(Verdict::immediate_denied);
    if (verdict != Verdict::accepted) return nak(verdict);

    const Kind kind = arrival.info.kind;
    expected_psn_ = expected_psn_ + (kind == Kind::read ? qp_.mtu().packets(headers.length) : 1);
    msn_ += arrival.info.has(wire::kLast);
    if (std::exchange(nak_outstanding_, false)) responses_.withdraw_rnr();
    if (wire::describe(kind).has_own_response()) return;
    last_data_psn_ = headers.psn;
    if (headers.ack_requested) responses_.schedule_ack();
}

// By the specification, a duplicate is answered again. Only a READ is also carried out again.
void Responder::receive_duplicate(const Arrival& arrival) {
    const Kind kind = arrival.info.kind;
    if (!wire::describe(kind).has_own_response()) {
        responses_.schedule_ack();
    } else if (kind == Kind::flush) {
        responses_.repeat_flush({arrival.packet.headers.psn, msn_});
    } else if (!responses_.repeat(arrival.packet.headers, kind)) {
        return qp_.drop(Counter::duplicate_request, arrival.packet);
    }
    ++qp_.env.counters[Counter::duplicate_request];
}

// By the specification, UC gives up a message at its first gap or error, and keeps its receive for
// the next one.
void Responder::receive_unreliable(const Arrival& arrival) {
    const wire::Psn psn = arrival.packet.headers.psn;
    if (psn != expected_psn_) {
        ++qp_.env.counters[Counter::out_of_sequence];
        explain::out_of_sequence(qp_, arrival.packet, expected_psn_);
    }
    if (psn != expected_psn_ || arrival.info.has(wire::kFirst)) message_ = {};

    const Verdict verdict = execute(arrival);
    expected_psn_ = psn + 1;
    if (verdict == Verdict::accepted) return;
    count_drop(verdict, arrival);
    message_ = {};
    if (verdict == Verdict::receive_too_short || verdict == Verdict::receive_unreachable) {
        nak(verdict);
    } else if (verdict != Verdict::no_receive) {
        ++qp_.env.counters[Counter::rx_drop_refused];
    }
}

void Responder::receive_datagram(const Arrival& arrival) {
    static constexpr std::array<uint8_t, wire::kGrhSize - wire::kIpv4Size> kFiller{};
    const wire::Packet& packet = arrival.packet;
    if (packet.headers.qkey != qp_.attributes.qkey) return qp_.drop(Counter::rx_drop_qkey, packet);
    if (!receives_.begin()) return count_drop(Verdict::no_receive, arrival);

    // The buffer starts with 40 bytes for the network header; IPv4's fills their second half.
    const size_t filler = packet.envelope.network == wire::NetworkType::ipv4 ? kFiller.size() : 0;
    abi::Cqe completion{.source_qpn = value(packet.headers.source_qp),
                        .opcode = IBV_WC_RECV,
                        .wc_flags = IBV_WC_GRH};
    const Verdict verdict = scatter(
        {{kFiller.data(), filler}, packet.datagram.first(wire::kGrhSize - filler), packet.payload});
    if (verdict == Verdict::accepted) return receives_.complete(arrival, completion);
    count_drop(verdict, arrival);
    // Anybody can send a datagram, so one that is too long does not stop the QP.
    if (verdict == Verdict::receive_too_short) return receives_.fail(IBV_WC_LOC_LEN_ERR);
    nak(verdict);
}

Verdict Responder::execute(const Arrival& arrival) {
    if (arrival.info.kind == Kind::unknown) return Verdict::unsupported;
    if (!is_in_order(arrival.info)) return Verdict::out_of_order;
    if (!has_valid_size(arrival)) return Verdict::wrong_size;
    if (!receives_.choose_queue(arrival)) return Verdict::unknown_srq;
    if (abi::remote_access_for(arrival.info.kind, arrival.packet.headers.feth) &
        ~qp_.attributes.qp_access_flags)
        return Verdict::not_enabled;
    switch (arrival.info.kind) {
    case Kind::send: return execute_send(arrival);
    case Kind::write: return execute_write(arrival);
    case Kind::read: return execute_read(arrival.packet.headers);
    case Kind::atomic: return execute_atomic(arrival.packet.headers);
    case Kind::atomic_write: return execute_atomic_write(arrival.packet);
    case Kind::flush: return execute_flush(arrival.packet.headers);
    default: return Verdict::unsupported;
    }
}

bool Responder::is_in_order(const wire::OpcodeInfo& info) const {
    return message_.kind == (info.has(wire::kFirst) ? Kind::unknown : info.kind);
}

bool Responder::has_valid_size(const Arrival& arrival) const {
    const wire::OpcodeInfo& info = arrival.info;
    const size_t size = arrival.packet.payload.size();
    if (info.has(wire::kReth) && arrival.packet.headers.length > wire::kMaxMessage) return false;
    if (!info.has(wire::kPayload)) return size == 0;
    if (!info.has(wire::kLast)) return size == qp_.mtu().bytes();
    return size <= qp_.mtu().bytes() && (size > 0 || info.has(wire::kFirst));
}

Verdict Responder::execute_send(const Arrival& arrival) {
    const auto& [packet, info, gid_index] = arrival;
    if (info.has(wire::kFirst)) {
        if (!receives_.begin()) return Verdict::no_receive;
        message_ = {{Kind::send}};
    }

    abi::Cqe completion{.opcode = IBV_WC_RECV};
    const bool whole = info.has(wire::kFirst) && info.has(wire::kLast);
    const Verdict verdict = whole && receives_.scatter_to_cqe(packet.payload, completion)
                                ? Verdict::accepted
                                : scatter({packet.payload});
    if (verdict != Verdict::accepted || !info.has(wire::kLast)) return verdict;

    if (info.has(wire::kIeth)) {
        if (!qp_.env.tables.keys.invalidate(receives_.accessor(), packet.headers.rkey))
            return Verdict::cannot_invalidate;
        completion.wc_flags = IBV_WC_WITH_INV;
        completion.immediate = packet.headers.rkey;
    }
    receives_.complete(arrival, completion);
    message_ = {};
    return Verdict::accepted;
}

Verdict Responder::execute_write(const Arrival& arrival) {
    const auto& [packet, info, gid_index] = arrival;
    const bool first = info.has(wire::kFirst);
    const bool last = info.has(wire::kLast);

    // Nothing changes until the packet has passed every check, as an RNR NAK brings it back.
    Message message = message_;
    if (first)
        message = {
            {Kind::write, packet.headers.rkey, packet.headers.address, packet.headers.length}};
    const uint32_t left = message.length - message.received;
    if (last ? packet.payload.size() != left : packet.payload.size() >= left)
        return Verdict::wrong_length;
    const Translation to = qp_.env.tables.keys.translate(receives_.accessor(), message.rkey,
                                                         message.address + message.received, left,
                                                         IBV_ACCESS_REMOTE_WRITE);
    // By the specification, the R_Key of an empty message is not checked.
    if (left > 0 && !to) return Verdict::access_denied;
    if (info.has(wire::kImmediate) && !receives_.begin()) return Verdict::no_receive;

    if (left > 0) {
        qp_.env.dma_writes.write(to.address, packet.payload, tag(kRemoteTarget));
        // The specification doesn't promise it, but a ConnectX does it and programs poll that word.
        if (last) qp_.env.dma_writes.order_last_word();
    }
    message.received += packet.payload.size();
    message_ = last ? Message{} : message;
    if (info.has(wire::kImmediate)) {
        abi::Cqe completion{.byte_len = message.length, .opcode = IBV_WC_RECV_RDMA_WITH_IMM};
        receives_.complete(arrival, completion);
    }
    return Verdict::accepted;
}

Verdict Responder::execute_read(const wire::Headers& headers) {
    if (headers.length > 0 &&
        !qp_.env.tables.keys.translate(receives_.accessor(), headers.rkey, headers.address,
                                       headers.length, IBV_ACCESS_REMOTE_READ))
        return Verdict::access_denied;

    ResponderResource* resource = add_resource(headers, Kind::read);
    if (!resource) return Verdict::too_many_reads;
    resource->length = resource->due_length = headers.length;
    resource->packets = resource->end = qp_.mtu().packets(headers.length);
    return Verdict::accepted;
}

Verdict Responder::execute_atomic(const wire::Headers& headers) {
    if (headers.address % sizeof(uint64_t) != 0) return Verdict::misaligned;
    const Translation word =
        qp_.env.tables.keys.translate(receives_.accessor(), headers.rkey, headers.address,
                                      sizeof(uint64_t), IBV_ACCESS_REMOTE_ATOMIC);
    if (!word) return Verdict::access_denied;

    ResponderResource* resource = add_resource(headers, Kind::atomic);
    if (!resource) return Verdict::too_many_reads;
    resource->atomic = {wire::operation_of(headers.opcode) == wire::Operation::compare_swap,
                        headers.compare, headers.swap_or_add};
    qp_.env.dma_writes.atomic(word.address, resource->atomic, tag(kRemoteTarget));
    return Verdict::accepted;
}

Verdict Responder::execute_atomic_write(const wire::Packet& packet) {
    constexpr size_t kSize = sizeof(uint64_t);
    const wire::Headers& headers = packet.headers;
    if (headers.length != kSize || packet.payload.size() != kSize) return Verdict::wrong_length;
    const Translation word = qp_.env.tables.keys.translate(
        receives_.accessor(), headers.rkey, headers.address, kSize, IBV_ACCESS_REMOTE_WRITE);
    if (!word) return Verdict::access_denied;
    if ((headers.address | word.address.value) % kSize != 0) return Verdict::misaligned;
    if (!word.address.takes_single_stores()) return Verdict::no_single_store;

    ResponderResource* resource = add_resource(headers, Kind::atomic_write);
    if (!resource) return Verdict::too_many_reads;
    // In the frame the bytes are not aligned, and a copy from there might go in two parts.
    uint64_t& value = resource->atomic.operand = wire::load_raw<uint64_t>(packet.payload.data());
    qp_.env.dma_writes.write(word.address, {reinterpret_cast<uint8_t*>(&value), kSize},
                             tag(kRemoteTarget));
    qp_.env.dma_writes.order_last_word();
    return Verdict::accepted;
}

// There is nothing to do: every response waits for the DMA writes before it, and those are then
// visible to all. No key allows persistent placement.
Verdict Responder::execute_flush(const wire::Headers& headers) {
    const auto feth = abi::Feth::decode(headers.feth);
    if (!feth.is_valid()) return Verdict::unsupported;
    const Translation range = qp_.env.tables.keys.translate(
        receives_.accessor(), headers.rkey, headers.address, headers.length, feth.access());
    // A FLUSH of the whole region may name any range.
    if (!range && !(feth.level == abi::kFlushRegion && range.denial == Denial::out_of_range))
        return Verdict::access_denied;
    return responses_.add_flush({headers.psn, msn_ + 1}) ? Verdict::accepted
                                                         : Verdict::too_many_reads;
}

ResponderResource* Responder::add_resource(const wire::Headers& headers, Kind kind) {
    ResponderResource* resource = responses_.add();
    if (resource)
        *resource = {.kind = kind,
                     .first_psn = headers.psn,
                     .msn = msn_ + 1,
                     .pd = receives_.accessor().pd,
                     .rkey = headers.rkey,
                     .address = headers.address};
    return resource;
}

void Responder::count_drop(Verdict verdict, const Arrival& arrival) {
    ++qp_.counters.dropped_pkts;
    explain::not_executed(qp_, verdict, arrival.packet, message_, receives_);
}

// Ends the connection at the expected PSN. The program hears of it through the receive that was
// at fault, or else through an event.
void Responder::nak(Verdict verdict) {
    Syndrome syndrome = Syndrome::invalid_request;
    if (verdict == Verdict::access_denied || verdict == Verdict::immediate_denied ||
        verdict == Verdict::cannot_invalidate)
        syndrome = Syndrome::remote_access_error;
    if (verdict == Verdict::receive_unreachable || verdict == Verdict::no_single_store)
        syndrome = Syndrome::remote_operational_error;
    if (qp_.is_reliable()) {
        responses_.cancel_from(expected_psn_);
        responses_.schedule_nak(syndrome);
    }

    qp_.set_state(IBV_QPS_ERR);
    switch (verdict) {
    case Verdict::immediate_denied: return receives_.fail(IBV_WC_LOC_ACCESS_ERR);
    case Verdict::receive_too_short: return receives_.fail(IBV_WC_LOC_LEN_ERR);
    case Verdict::receive_unreachable: return receives_.fail(IBV_WC_LOC_PROT_ERR);
    case Verdict::out_of_order:
    case Verdict::wrong_size:
    case Verdict::wrong_length:
    case Verdict::unknown_srq:
    case Verdict::unsupported: return qp_.setup.raise(IBV_EVENT_QP_REQ_ERR);
    default: return qp_.setup.raise(IBV_EVENT_QP_ACCESS_ERR);
    }
}

// The memory behind a valid key has gone. Packets after the failed one were already accepted, so
// this takes back what they did.
void Responder::copy_failed(const dma::Tag& tag) {
    const wire::Psn psn(tag.sequence);
    const bool in_receive = tag.purpose == kReceiveBuffer;
    if (tag.purpose == kReadSource) {
        qp_.env.frames.withdraw_from(tag.position);
    } else {
        receives_.fail_from(tag.position, in_receive ? IBV_WC_LOC_PROT_ERR : IBV_WC_WR_FLUSH_ERR);
    }
    // The NAK names the earliest packet that failed.
    if (qp_.state() == IBV_QPS_ERR && !psn.before(expected_psn_)) return;
    expected_psn_ = psn;
    if (tag.process_has_ended) {
        // On Linux its pages outlast its QPs, so all that a peer ever notices is silence.
        explain::memory_has_ended(qp_);
        responses_.cancel_from(psn);
        responses_.withdraw_acknowledgement();
        qp_.set_state(IBV_QPS_ERR);
        return qp_.setup.raise(IBV_EVENT_QP_FATAL);
    }
    explain::unmapped_target(qp_, psn, in_receive);
    nak(in_receive ? Verdict::receive_unreachable : Verdict::access_denied);
}

bool Responder::transmit(unsigned quantum) {
    if (const auto unreadable = responses_.send_responses(quantum)) {
        expected_psn_ = *unreadable;
        nak(Verdict::access_denied);
    }
    send_acknowledgement();
    return has_work();
}

dma::Tag Responder::tag(Purpose purpose) {
    return {this, expected_psn_.value(), receives_.position(), purpose};
}

Verdict Responder::scatter(std::initializer_list<wire::Bytes> parts) {
    for (const wire::Bytes part : parts) {
        const ibv_wc_status status = receives_.append(part, tag(kReceiveBuffer));
        if (status == IBV_WC_LOC_LEN_ERR) return Verdict::receive_too_short;
        if (status != IBV_WC_SUCCESS) return Verdict::receive_unreachable;
    }
    return Verdict::accepted;
}

}  // namespace uroce::transport
