// The receiving half of a QP: checks each request packet, and carries it out.
#pragma once

#include <initializer_list>

#include "transport/explain.hpp"
#include "transport/qp_context.hpp"
#include "transport/receive_cursor.hpp"
#include "transport/response_queue.hpp"

namespace uroce::transport {

class Responder final : dma::Client {
public:
    explicit Responder(QpContext& qp)
        : qp_(qp), responses_(qp, *this, kReadSource), receives_(qp) {}

    void start(wire::Psn expected);
    void resume() { responses_.deepen(qp_.attributes.max_dest_rd_atomic); }
    // Stops answering, for a QP that its program resets, destroys or puts in the error state. The
    // program may have seen a completion or a changed word, so the peer still gets its answer.
    void stop() {
        responses_.hand_over_to_engine(last_data_psn_, expected_psn_, msn_);
        responses_.reset(0);
    }
    void reset();

    void receive(const Arrival& arrival);
    // Sends up to `quantum` packets. Returns whether more are due.
    bool transmit(unsigned quantum);
    bool has_work() const { return responses_.is_due(); }
    bool owes_only_acknowledgement() const { return has_work() && !responses_.responses_due(); }
    void send_acknowledgement() {
        responses_.send_acknowledgement(last_data_psn_, expected_psn_, msn_);
    }

    wire::Psn expected_psn() const { return expected_psn_; }
    ReceiveCursor& receives() { return receives_; }

private:
    // Of a DMA. Its tag also has the PSN, and the position of its frame or receive completion.
    enum Purpose : uint8_t { kReceiveBuffer, kRemoteTarget, kReadSource };

    // The SEND or WRITE whose last packet has yet to come. Only a WRITE has more than a kind.
    struct Message : RemoteAccess {
        uint32_t received = 0;
    };

    void receive_reliable(const Arrival& arrival);
    void receive_duplicate(const Arrival& arrival);
    void receive_unreliable(const Arrival& arrival);
    void receive_datagram(const Arrival& arrival);

    Verdict execute(const Arrival& arrival);
    bool is_in_order(const wire::OpcodeInfo& info) const;
    bool has_valid_size(const Arrival& arrival) const;
    Verdict execute_send(const Arrival& arrival);
    Verdict execute_write(const Arrival& arrival);
    Verdict execute_read(const wire::Headers& headers);
    Verdict execute_atomic(const wire::Headers& headers);
    Verdict execute_atomic_write(const wire::Packet& packet);
    Verdict execute_flush(const wire::Headers& headers);
    ResponderResource* add_resource(const wire::Headers& headers, wire::Kind kind);
    [[gnu::cold]] void count_drop(Verdict verdict, const Arrival& arrival);
    void nak(Verdict verdict);
    void copy_failed(const dma::Tag& tag) override;
    dma::Tag tag(Purpose purpose);
    Verdict scatter(std::initializer_list<wire::Bytes> parts);

    QpContext& qp_;
    wire::Psn expected_psn_;
    // The PSN that an ACK names: that of the newest SEND or WRITE packet. If it named a READ or an
    // atomic, Soft-RoCE would complete that without its result.
    wire::Psn last_data_psn_;
    uint32_t msn_ = 0;  // the message sequence number of the AETH
    bool nak_outstanding_ = false;
    Message message_;
    ResponseQueue responses_;
    ReceiveCursor receives_;
};

}  // namespace uroce::transport
