// Runs one worker's QPs on one device. Packets, doorbells and the time go in; frames and
// completions come out. It knows no ports and no clocks.
//
// A turn is: set_time; receive, any number of times; commit; draft; seal; then take frames().
#pragma once

#include <array>
#include <span>

#include "transport/qp.hpp"
#include "transport/shipment.hpp"

namespace uroce::transport {

class Engine {
public:
    Engine(const DeviceTables& tables, unsigned worker);

    Environment& environment() { return env_; }
    void set_time(Time now) { env_.now = now; }

    // The packet's frame must stay where it is until the next commit.
    void receive(Qp& qp, const wire::Packet& packet, uint8_t gid_index);
    void ring(Qp& qp);
    // Moves the queued bytes, then shows programs their completions.
    void commit();

    // Fills frames() with acknowledgements, then with up to `budget` other frames.
    void draft(size_t budget);
    // Fetches their payloads, commits, and computes their ICRCs.
    void seal();

    // In place of seal: moves the frames out, to be filled elsewhere, if they may go and are worth
    // it. A commit must follow. Until `land`, the control plane must keep away.
    bool ship(Shipment& shipment);
    // Deals with what went wrong while a shipment was away. Its frames are then ready to send.
    void land(Shipment& shipment);
    FrameBatch& frames() { return env_.frames; }

    bool has_ready() const { return first_ready_ || !env_.owed_acknowledgements.empty(); }
    // Whether requests are waiting for the peer to catch up.
    bool has_backlog();
    Time next_deadline() const { return timers_.empty() ? kNever : timers_.begin()->first; }
    // Stops polling send queues and asks for doorbells instead, as a worker must before it sleeps.
    void stop_watching();

    // For the control plane, between turns.
    void modify(Qp& qp, const Modification& change);
    static ibv_qp_attr query(Qp& qp) { return qp.query(); }
    void remove(Qp& qp);

private:
    // Frames that a QP sends before the next has its turn.
    static constexpr unsigned kQuantum = 64;
    // Enough to share a system call's cost, and few enough to stay in the cache.
    static constexpr size_t kMostBytesDrafted = 256 << 10;
    static constexpr size_t kLeastBytesShipped = 96 << 10;
    static constexpr size_t kMostWatched = 32;
    static constexpr size_t kMostPendingReceives = 256;

    void touch(Qp& qp);
    void make_ready(Qp& qp);
    void unlink_ready(Qp& qp);
    void watch(Qp& qp);
    void unwatch(Qp& qp);
    void schedule_timer(Qp& qp);
    void expire_timers();
    void send_owed_acknowledgements();

    Environment env_;
    // QPs that have something to send, served in turn.
    Qp* first_ready_ = nullptr;
    Qp* last_ready_ = nullptr;
    // QPs that the next commit must settle.
    Qp* touched_ = nullptr;
    // QPs that sent lately, whose queues are polled so that their programs need not ring.
    std::array<Qp*, kMostWatched> watched_{};
    size_t watched_count_ = 0;
    size_t next_evicted_ = 0;
    // An entry may be earlier than its QP's deadline, which moves with every ACK.
    Qp::Timers timers_;
};

}  // namespace uroce::transport
