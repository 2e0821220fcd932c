// What an RC responder owes its peer, sent in PSN order: READ data, atomic results, then one ACK
// or NAK for everything else.
#pragma once

#include <optional>
#include <vector>

#include "transport/qp_context.hpp"

namespace uroce::transport {

// A READ or an atomic, remembered so that a duplicate can be answered.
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

class ResponseQueue {
public:
    ResponseQueue(QpContext& qp, dma::Client& reader, uint8_t purpose)
        : qp_(qp), reader_(reader), purpose_(purpose) {}

    // Forgets everything, and remembers up to `depth` answers from now on.
    void reset(uint32_t depth);
    // Takes over a new depth, if that loses nothing.
    void deepen(uint32_t depth);

    // Null if the peer has more outstanding than it may.
    ResponderResource* add();
    // False if the duplicate matches nothing remembered.
    bool repeat(const wire::Headers& duplicate, wire::Kind kind);
    void cancel_from(wire::Psn psn);

    // Any number of ACKs become one, and a NAK implies them.
    void acknowledge() { syndrome_ = syndrome_.value_or(wire::Syndrome::ack); }
    void refuse(wire::Syndrome nak) { syndrome_ = nak; }
    void withdraw_rnr() {
        if (syndrome_ && wire::is_rnr(*syndrome_)) syndrome_ = wire::Syndrome::ack;
    }

    bool answers_due() const { return oldest_due_ != added_; }
    bool is_due() const { return answers_due() || syndrome_; }
    // Stops at a READ whose key no longer holds, and returns the PSN that it could not send.
    std::optional<wire::Psn> send_answers(unsigned quantum);
    void send_acknowledgement(wire::Psn acknowledged, wire::Psn expected, uint32_t msn);
    // Leaves it for the engine to send, when there is a buffer.
    void hand_over_acknowledgement(wire::Psn acknowledged, wire::Psn expected, uint32_t msn);

private:
    wire::Headers take_acknowledgement(wire::Psn acknowledged, wire::Psn expected, uint32_t msn);
    ResponderResource& at(uint32_t index) { return answers_[index & (answers_.size() - 1)]; }
    uint32_t oldest() const { return added_ - remembered_; }
    void skip_sent();
    bool send_read_response(ResponderResource& answer);
    void send_atomic_response(const ResponderResource& answer);

    QpContext& qp_;
    dma::Client& reader_;
    uint8_t purpose_;
    std::vector<ResponderResource> answers_;
    uint32_t added_ = 0;
    uint32_t remembered_ = 0;
    uint32_t oldest_due_ = 0;
    std::optional<wire::Syndrome> syndrome_;
};

}  // namespace uroce::transport
