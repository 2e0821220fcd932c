// Runs a set of QPs of one device. Packets, doorbells and the time go in. Frames, completions and
// requests for DMA come out.
//
// `receive` asks for DMA writes, and `transmit` for DMA reads. The caller has those copies made,
// and then calls `on_copies_done`. Only that publishes completions and acknowledges packets.
#pragma once

#include <array>
#include <span>

#include "transport/qp.hpp"

namespace uroce::transport {

class Engine {
public:
    // A device's engines are numbered, and each has its own ring in every CQ.
    Engine(const DeviceTables& tables, unsigned index, BuiltFrames::Allocate allocate);

    Environment& environment() { return env_; }
    void set_time(Time now) { env_.now = now; }

    // False until the copies are done, if too many have been asked for.
    bool can_receive() const {
        return env_.dma_writes.has_room() && env_.pending_receives.size() < kMostPendingReceives;
    }
    // The packet's frame must stay where it is until the copies are done.
    void receive(Qp& qp, const wire::Packet& packet, uint8_t gid_index);
    // The program has rung the doorbell for this QP.
    void on_doorbell(Qp& qp);
    // Adds up to `budget` frames to frames(). No DMA write may be outstanding: a READ response or
    // a fenced request must see what earlier packets brought.
    void transmit(size_t budget);

    dma::Queue& dma_reads() { return env_.dma_reads; }
    dma::Queue& dma_writes() { return env_.dma_writes; }
    // Whether on_copies_done has anything to do.
    bool awaits_copies() const { return active_ != nullptr; }
    // Both queues must have been run. It may add ACKs to frames().
    void on_copies_done();
    // Ready to leave once the copies are done and each has its ICRC.
    BuiltFrames& frames() { return env_.frames; }

    bool has_ready() const { return first_ready_ || !env_.owed_responses.empty(); }
    // Whether a send queue holds requests that have not been started.
    bool has_backlog();
    Time next_deadline() const { return timers_.empty() ? kNever : timers_.begin()->first; }
    // Stops polling send queues, and asks for doorbells instead.
    void request_doorbells();

    // For the control plane. No copy may be outstanding.
    void modify(Qp& qp, const Modification& change);
    static ibv_qp_attr query(Qp& qp) { return qp.query(); }
    void remove(Qp& qp);

private:
    // Frames that a QP sends before the next has its turn.
    static constexpr unsigned kQuantum = 64;
    // For one call of transmit: enough to share a DMA's fixed cost, and few enough to stay cached.
    static constexpr size_t kMostPayloadBytes = 256 << 10;
    static constexpr size_t kMostPolled = 32;
    static constexpr size_t kMostPendingReceives = 256;

    void mark_active(Qp& qp);
    void make_ready(Qp& qp);
    void unlink_ready(Qp& qp);
    void start_polling(Qp& qp);
    void stop_polling(Qp& qp);
    void schedule_timer(Qp& qp);
    void expire_timers();
    void send_owed_responses();

    Environment env_;
    // QPs that have something to send, served in turn.
    Qp* first_ready_ = nullptr;
    Qp* last_ready_ = nullptr;
    // QPs that have done something since the last on_copies_done.
    Qp* active_ = nullptr;
    // QPs that sent lately. Their send queues are polled, so a post needs no doorbell.
    std::array<Qp*, kMostPolled> polled_{};
    size_t polled_count_ = 0;
    size_t next_evicted_ = 0;
    // An entry may be earlier than its QP's deadline, which moves with every ACK.
    Qp::Timers timers_;
};

}  // namespace uroce::transport
