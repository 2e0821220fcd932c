// One worker's share of one device: moves frames between the port and a transport engine.
#pragma once

#include <array>
#include <map>

#include "base/rate_limit.hpp"
#include "transport/engine.hpp"
#include "worker/icrc_lookahead.hpp"
#include "worker/impairments.hpp"
#include "worker/nic.hpp"

namespace uroce::worker {

class Worker;

// Used only on its worker, or inside Worker::call.
class DeviceQueue {
public:
    // Frames that a port is given at once.
    static constexpr size_t kBurst = 64;

    DeviceQueue(Nic& nic, Worker& worker);
    DeviceQueue(const DeviceQueue&) = delete;
    ~DeviceQueue();

    // The steps of a turn, which Worker puts in order.
    void begin_turn(Time now);
    void read_port();
    // Gives the frames that have arrived to their QPs, which ask for DMA writes.
    void receive();
    // Lets QPs build frames and ask for DMA reads, unless `most_waiting` frames are waiting
    // already.
    void build_frames(size_t most_waiting);
    // Makes the copies that are still to be made, and publishes completions.
    void complete();
    // Passes the built frames on: to the port's backlog, or back to this device.
    void send_frames();
    void write_port();
    // Returns whether the turn has done anything.
    bool end_turn();

    // The steps that touch payloads and no QP, and so may run on the DMA helper. Whatever they
    // have done, `receive` and `complete` don't do again.
    void check_icrcs() { lookahead_.check(); }
    void scatter() { engine_.dma_writes().run(); }
    // Also appends the ICRCs.
    void gather();
    void gather_on_helper();

    // Names the frames for check_icrcs.
    void choose_frames_to_check() { lookahead_.list(arrived_); }
    size_t bytes_arrived() const { return bytes_arrived_; }
    size_t bytes_to_gather() { return engine_.frames().payload_bytes(); }
    // Sent and received, since the last time.
    uint64_t take_bytes_moved() {
        const uint64_t total =
            counters()[transport::Counter::sent_bytes] + counters()[transport::Counter::rcvd_bytes];
        return total - std::exchange(bytes_moved_, total);
    }

    void on_doorbell(uint32_t qp_index);
    bool has_work();
    Time next_deadline() const {
        return std::min(engine_.next_deadline(), impairments_.next_release());
    }
    Port& port() const { return nic_.port; }
    // A port may have fewer queues than there are workers.
    std::optional<unsigned> port_queue() const { return port_queue_; }
    bool port_is_internal() const { return port_is_internal_; }

    transport::Engine& engine() { return engine_; }
    transport::Counters& counters() { return engine_.environment().counters; }
    Duration busy_time() const { return busy_time_; }

    // For the control plane.
    // Here and below, `target` is the next hop's MAC and flags, as in addressing::NextHop.
    void send(wire::Bytes frame, uint64_t target);
    void set_filter(std::shared_ptr<const addressing::ReceiveFilter> filter) {
        filter_ = std::move(filter);
    }
    void set_members(const wire::Gid& group, GroupMembers members);

private:
    static constexpr size_t kMostReceived = transport::BuiltFrames::kCapacity;
    // The rest of the engine's frames are left for ACKs.
    static constexpr size_t kMostBuilt = 192;

    enum class Outcome : uint8_t { finished, given_away, blocked };
    enum class Source : uint8_t { port, port_with_icrc_checked, other_worker };

    // Receiving, in device_queue_receive.cpp.
    // Takes and returns the number of frames that this turn has received.
    size_t receive_arrived(size_t taken);
    // If the port has a rate, a frame that arrives waits in the switch before it is enqueued.
    void arrive(rte_mbuf* frame);
    void enqueue(rte_mbuf* frame);
    Outcome dispatch(rte_mbuf* frame, Source source);
    Outcome dispatch_other(rte_mbuf* frame);
    Outcome dispatch_multicast(rte_mbuf* frame, const wire::Packet& packet, uint8_t gid_index,
                               Source source);
    Outcome to_control(FrameRing& ring, rte_mbuf* frame);
    bool hand_over(unsigned worker, FrameRing DeviceQueue::* ring, rte_mbuf* frame);
    bool check_icrc_and_count(rte_mbuf* frame, const wire::Packet& packet, Source source);
    void deliver(transport::Qp& qp, const wire::Packet& packet, uint8_t gid_index);
    void deliver_and_record(transport::Qp& qp, rte_mbuf* frame, const wire::Packet& packet,
                            uint8_t gid_index);
    void record_arrival(rte_mbuf* frame, std::string_view comment);
    [[gnu::cold]] Outcome drop(transport::Counter reason, rte_mbuf* frame);

    // Sending, in device_queue.cpp.
    size_t allocate(std::span<transport::BuiltFrames::Buffer> buffers);
    void free_spares();
    void finish_copies();
    void append_icrcs(size_t end);
    void emit(rte_mbuf* frame, uint64_t target);
    void route(rte_mbuf* frame, uint64_t target);
    void discard(transport::Counter reason, rte_mbuf* frame);

    Nic& nic_;
    Worker& worker_;
    const std::optional<unsigned> port_queue_;
    const bool port_is_internal_;
    const bool port_has_rate_;
    transport::Engine engine_;
    std::shared_ptr<const addressing::ReceiveFilter> filter_;
    std::map<wire::Gid, GroupMembers> groups_;

    FrameQueue arrived_;
    size_t bytes_arrived_ = 0;
    IcrcLookahead lookahead_;
    wire::Packet packet_;  // kept, since clearing one for each frame is slow
    // Received frames that DMA writes may still refer to.
    std::array<rte_mbuf*, kMostReceived> received_{};
    size_t received_count_ = 0;

    // Of the engine's frames: how many `build_frames` left, and how many have their ICRC.
    alignas(abi::kCacheLine) size_t frames_built_ = 0;
    size_t icrcs_appended_ = 0;
    FrameQueue leaving_;

    // From other workers: frames for our QPs, and frames for the port if they have no queue.
    FrameRing inbox_{512};
    FrameRing outbox_{512};
    uint32_t workers_to_wake_ = 0;
    bool control_to_wake_ = false;

    Impairments impairments_;
    RateLimit explanations_;
    Duration busy_time_{};
    uint64_t bytes_moved_ = 0;
    bool has_worked_ = false;
};

}  // namespace uroce::worker
