// What an RC responder owes its peer, sent in PSN order: the responses to READs, atomics, ATOMIC
// WRITEs and FLUSHes, then one ACK or NAK for everything else.
#pragma once

#include <optional>
#include <vector>

#include "transport/qp_context.hpp"

namespace uroce::transport {

// The specification's name for the record of a READ, atomic or ATOMIC WRITE. It drives the
// response, and is kept so that a duplicate request can be answered. A QP has max_dest_rd_atomic of
// them. The response to an ATOMIC WRITE is that to a READ of no bytes.
struct ResponderResource {
    wire::Kind kind = wire::Kind::unknown;
    wire::Psn first_psn;
    uint32_t packets = 1;
    uint32_t msn = 0;
    PdId pd{};
    uint32_t rkey = 0;
    uint64_t address = 0;
    uint32_t length = 0;
    dma::Atomic atomic;

    // Packets [next, end) are due, as a response that starts at packet `start` and stops at byte
    // `due_length`. A duplicate may ask for any part.
    uint32_t start = 0;
    uint32_t next = 0;
    uint32_t end = 1;
    uint32_t due_length = 0;
    bool sent_whole = false;

    bool is_due() const { return next < end; }
    void cancel() { next = end; }
};

// A FLUSH gets that response too, but takes no resource, because Soft-RoCE doesn't count it against
// max_rd_atomic. A duplicate needs no record, as there is no result.
struct FlushResponse {
    wire::Psn psn;
    uint32_t msn;
};

class ResponseQueue {
public:
    ResponseQueue(QpContext& qp, dma::Client& reader, uint8_t purpose)
        : qp_(qp), reader_(reader), purpose_(purpose) {}

    // Forgets everything, and has `depth` resources from now on.
    void reset(uint32_t depth);
    // Takes over a new depth, if that loses nothing.
    void deepen(uint32_t depth);

    // Null if the peer has more outstanding than it may.
    ResponderResource* add();
    // False if the duplicate matches nothing remembered.
    bool repeat(const wire::Headers& duplicate, wire::Kind kind);
    // False if the QP has no resources at all.
    bool add_flush(FlushResponse response);
    void repeat_flush(FlushResponse response);
    void cancel_from(wire::Psn psn);

    // For send_acknowledgement. Any number of ACKs become one, and a NAK implies them.
    void schedule_ack() { syndrome_ = syndrome_.value_or(wire::Syndrome::ack); }
    void schedule_nak(wire::Syndrome syndrome) { syndrome_ = syndrome; }
    void withdraw_acknowledgement() { syndrome_.reset(); }
    void withdraw_rnr() {
        if (syndrome_ && wire::is_rnr(*syndrome_)) syndrome_ = wire::Syndrome::ack;
    }

    bool responses_due() const { return resources_due() || !flushes_.empty(); }
    bool is_due() const { return responses_due() || syndrome_; }
    // Stops at a READ whose key no longer holds, and returns the PSN that it could not send.
    std::optional<wire::Psn> send_responses(unsigned quantum);
    // Once no response is due before it. An ACK names `acknowledged`, and a NAK `expected`.
    void send_acknowledgement(wire::Psn acknowledged, wire::Psn expected, uint32_t msn);
    // Leaves what is due for the engine to send, up to the first READ, which would need memory.
    void hand_over_to_engine(wire::Psn acknowledged, wire::Psn expected, uint32_t msn);

private:
    wire::Headers take_acknowledgement(wire::Psn acknowledged, wire::Psn expected, uint32_t msn);
    ResponderResource& at(uint32_t index) { return resources_[index & (resources_.size() - 1)]; }
    uint32_t oldest() const { return added_ - remembered_; }
    bool resources_due() const { return oldest_due_ != added_; }
    void skip_sent();
    void imply_acknowledgement();
    bool flush_is_next();
    // A response must be due.
    bool read_is_next();
    void note_sent(ResponderResource& resource);
    wire::Headers response_headers(wire::Operation operation, wire::Psn psn, uint32_t msn) const;
    bool send_read_response(ResponderResource& resource);
    // The next response, which must be to an atomic, an ATOMIC WRITE or a FLUSH.
    wire::Headers take_response_without_payload();

    QpContext& qp_;
    dma::Client& reader_;
    uint8_t purpose_;
    // A ring with free-running indices. Of all that were ever added, the newest `remembered_` are
    // still there, and those from `oldest_due_` on may have packets to send.
    std::vector<ResponderResource> resources_;
    uint32_t added_ = 0;
    uint32_t remembered_ = 0;
    uint32_t oldest_due_ = 0;
    std::vector<FlushResponse> flushes_;      // those that are due, in PSN order
    std::optional<wire::Syndrome> syndrome_;  // of the ACK or NAK that is due
};

}  // namespace uroce::transport
