// The responder's place in its receive WQEs: takes one, fills it and completes it.
#pragma once

#include "transport/qp_context.hpp"

namespace uroce::transport {

// A packet, and what the device has found out about it.
struct Arrival {
    const wire::Packet& packet;
    const wire::OpcodeInfo& info;
    uint8_t gid_index;
};

class ReceiveCursor {
public:
    explicit ReceiveCursor(QpContext& qp)
        : qp_(qp), own_queue_(qp.setup.receive_ring, qp.setup.pd) {}

    // An XRC request names the SRQ whose receives, PD and CQ it uses. False if there is none.
    bool choose_queue(const Arrival& arrival);
    // Whose keys the current request may use.
    Accessor accessor() const;

    // Starts a message, in the receive that an abandoned one left or else in the next. False if
    // none is posted.
    bool begin();
    // Puts a small, whole message in its CQE, as a ConnectX does. The poll then copies it to the
    // buffer, and no DMA is needed. False if it can't.
    bool scatter_to_cqe(wire::Bytes message, abi::Cqe& completion);
    ibv_wc_status append(wire::Bytes bytes, const dma::Tag& tag);
    void complete(const Arrival& arrival, abi::Cqe& completion);

    // Completes the current receive, if there is one, with an error.
    void fail(ibv_wc_status status);
    // Gives `status` to the first receive that was incomplete at `position`, and flushes the rest.
    void fail_from(uint16_t position, ibv_wc_status status);
    uint16_t position() const { return qp_.env.pending_receives.size(); }
    void flush();
    void reset();

    // The current receive, whose keys it has, and how much of it the message needs so far.
    const ReceiveRequest& request() const { return request_; }
    const Accessor& owner() const { return owner_; }
    uint32_t filled() const { return filled_; }

    // Null if an XRC QP's latest SRQ has gone.
    CompletionQueue* cq() const;
    ReceiveQueue& own_queue() { return own_queue_; }

private:
    ReceiveQueue* xrc_srq() const;

    QpContext& qp_;
    bool holding_ = false;
    bool last_wqe_reported_ = false;
    uint32_t filled_ = 0;
    uint32_t xrc_srq_number_ = 0;
    Accessor owner_;  // of the receive's keys
    ReceiveQueue own_queue_;
    ReceiveRequest request_;
};

}  // namespace uroce::transport
