// The sending half of a QP: turns work requests into packets, and responses into completions.
#pragma once

#include <optional>

#include "transport/qp_context.hpp"
#include "transport/send_queue.hpp"

namespace uroce::transport {

class Requester final : dma::Client {
public:
    explicit Requester(QpContext& qp) : qp_(qp), queue_(qp.setup.send_ring) {}

    void start(wire::Psn first);
    // Carries on after SQD or SQE, with whatever attributes changed there.
    void resume();
    void reset();

    // Sends up to `quantum` packets. Returns whether it could send more at once.
    bool transmit(unsigned quantum);
    bool has_work();
    void receive(const wire::Packet& response, const wire::OpcodeInfo& info);
    Time deadline() const { return deadline_; }
    void on_deadline();
    // Makes the CQEs of the requests that have finished. Their copies must be done.
    void complete_finished();

    bool is_drained() const { return queue_.retired() == queue_.fetched(); }
    wire::Psn next_psn() const { return unassigned_psn_; }
    SendQueue& queue() { return queue_; }

private:
    // Packets in flight. The window halves on a loss, as go-back-N resends all of it. It
    // grows past its first size only while nothing signals congestion.
    static constexpr uint32_t kFirstWindow = 256;
    static constexpr uint32_t kMostBytesInFlight = 2 << 20;
    static constexpr uint32_t kNarrowestWindow = 32;
    static constexpr uint32_t kAckInterval = kNarrowestWindow / 2;

    // Of a DMA. Its tag also has the index of the request and, to gather, that of the frame.
    enum Purpose : uint8_t { kGather, kScatter };
    struct Failure {
        uint32_t index;
        ibv_wc_status status;
    };

    // Sending, in requester.cpp.
    bool may_send();
    bool fetch();
    bool must_wait(const Request& request) const;
    void run_local(const Request& request);
    bool change_window(const abi::SendWqe& wqe) const;
    void send_data(const Request& request);
    void send_datagram(const Request& request);
    void send_awaiting_response(const Request& request);
    void build_frame(const addressing::Path& path, const wire::Headers& headers, uint32_t offset,
                     uint32_t size);
    void note_sent(const Request& request, uint32_t psns, bool ack_requested);

    // Completing, in requester.cpp.
    void fail(uint32_t index, ibv_wc_status status);
    void reject_datagram(ibv_wc_status status);
    void copy_failed(const dma::Tag& tag) override;
    // Ends the oldest request, with a CQE if it is signaled or has failed.
    void retire(ibv_wc_status status);
    void flush();

    // Responses and recovery, in requester_responses.cpp.
    bool in_flight(wire::Psn psn) const { return psn.since(unacked_psn_) < packets_in_flight(); }
    uint32_t packets_in_flight() const { return unsent_psn_.since(unacked_psn_); }
    bool acknowledge_before(wire::Psn end);
    // Takes this many PSNs of the oldest request as acknowledged.
    void advance(uint32_t psns);
    void on_acknowledge(const wire::Headers& headers);
    void on_data(const wire::Packet& response, const wire::OpcodeInfo& info);
    void on_rnr_nak(wire::Syndrome syndrome);
    void on_loss(Counter reason);
    // Returns the request that this fails.
    const Request& abort_at(wire::Psn psn, ibv_wc_status status);
    void retry(Counter reason);
    void go_back();
    void refill_retries();
    void restart_timer();

    QpContext& qp_;
    SendQueue queue_;

    // Indices of the send queue: the oldest request that is not fully acknowledged, and the one
    // that is being sent. retired <= acked_ <= cursor_ <= fetched.
    uint32_t acked_ = 0;
    uint32_t cursor_ = 0;
    // In rising order: the oldest PSN without an ACK, the next to send, the first that was never
    // sent, and the first that no request has. The middle two differ only while resending.
    wire::Psn unacked_psn_;
    wire::Psn cursor_psn_;
    wire::Psn unsent_psn_;
    wire::Psn unassigned_psn_;
    // Just past the last packet that asked for an answer, since the cursor last went back.
    wire::Psn requested_psn_;

    uint32_t window_ = kFirstWindow;
    uint32_t reads_in_flight_ = 0;  // and all else that counts against max_rd_atomic
    uint8_t retries_left_ = 0;
    uint8_t rnr_retries_left_ = 0;
    bool recovering_ = false;      // has gone back, and seen no progress since
    bool rnr_wait_ = false;        // for the delay that an RNR NAK asked for
    bool window_changed_ = false;  // by the request at the cursor, which awaits its DmaGrace
    Time deadline_ = kNever;
    // Reported when the requests before it have completed.
    std::optional<Failure> failure_;
};

}  // namespace uroce::transport
