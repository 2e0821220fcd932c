// One worker's share of one device: moves frames between the port and the transport.
#pragma once

#include <array>
#include <map>

#include "base/rate_limit.hpp"
#include "transport/engine.hpp"
#include "worker/impairments.hpp"
#include "worker/nic.hpp"
#include "worker/relay.hpp"

namespace uroce::worker {

class Worker;

// Used only on its worker, or inside Worker::call.
class DeviceQueue {
public:
    DeviceQueue(Nic& nic, Worker& worker);
    DeviceQueue(const DeviceQueue&) = delete;
    ~DeviceQueue();

    // Receives a burst, then sends one. Returns whether there was anything to do.
    // With a runner, it may leave a large burst for that runner to fill and land. See Relay.
    bool turn(Time now, std::optional<unsigned> runner);
    bool is_shipping(unsigned runner) const { return cargo_[runner].under_way; }
    // The one function that needs no baton.
    void fill(unsigned runner);
    void land(unsigned runner);
    void ring(uint32_t qp_index);
    bool has_work();
    Time next_deadline() const {
        return std::min(engine_.next_deadline(), impairments_.next_release());
    }
    // The port's queue that this lane serves, if it serves one.
    std::optional<unsigned> queue() const { return queue_; }
    Port& port() const { return nic_.port; }

    transport::Engine& engine() { return engine_; }
    transport::Counters& counters() { return engine_.environment().counters; }
    // Since the last time.
    uint64_t take_bytes_moved() {
        const uint64_t total =
            counters()[transport::Counter::sent_bytes] + counters()[transport::Counter::rcvd_bytes];
        return total - std::exchange(bytes_moved_, total);
    }
    Duration busy_time() const { return busy_time_; }

    // For the control plane.
    void send(wire::Bytes frame, uint64_t target);
    void set_filter(std::shared_ptr<const addressing::ReceiveFilter> filter) {
        filter_ = std::move(filter);
    }
    void set_members(const wire::Gid& group, GroupMembers members);

private:
    static constexpr size_t kBurst = 64;
    static constexpr size_t kMostSent = 192;
    static constexpr size_t kMostReceived = transport::FrameBatch::kCapacity;
    static constexpr size_t kLentAtOnce = 8;

    using Buffers = std::array<rte_mbuf*, transport::FrameBatch::kCapacity>;
    struct Cargo {
        transport::Shipment shipment;
        Buffers buffers{};
        bool under_way = false;
    };

    enum class Outcome : uint8_t { finished, given_away, blocked };

    // Receiving, in lane_receive.cpp.
    bool receive();
    void read_port();
    void arrive(rte_mbuf* frame);
    void enqueue(rte_mbuf* frame);
    Outcome dispatch(rte_mbuf* frame, bool handed_over);
    Outcome dispatch_other(rte_mbuf* frame);
    Outcome dispatch_multicast(rte_mbuf* frame, const wire::Packet& packet, uint8_t gid_index,
                               bool handed_over);
    Outcome to_control(FrameRing& ring, rte_mbuf* frame);
    bool hand_over(unsigned worker, FrameRing DeviceQueue::* ring, rte_mbuf* frame);
    bool accept(rte_mbuf* frame, const wire::Packet& packet);
    void deliver_and_record(transport::Qp& qp, rte_mbuf* frame, const wire::Packet& packet,
                            uint8_t gid_index);
    void record_arrival(rte_mbuf* frame, std::string_view comment);
    [[gnu::cold]] Outcome drop(transport::Counter reason, rte_mbuf* frame);

    // Sending, in lane.cpp.
    bool transmit(std::optional<unsigned> runner);
    bool ship(Cargo& cargo);
    void emit_batch(transport::FrameBatch& batch, const Buffers& buffers);
    void lend_more();
    void forget_buffers(size_t spent);
    void emit(rte_mbuf* frame, uint64_t target);
    void route(rte_mbuf* frame, uint64_t target);
    void write_port();
    void discard(transport::Counter reason, rte_mbuf* frame);

    Nic& nic_;
    Worker& worker_;
    const std::optional<unsigned> queue_;
    const bool port_is_internal_;
    const bool port_has_rate_;
    transport::Engine engine_;
    std::shared_ptr<const addressing::ReceiveFilter> filter_;
    std::map<wire::Gid, GroupMembers> groups_;

    // The first `lent_` are with the engine.
    Buffers buffers_{};
    size_t lent_ = 0;
    std::array<Cargo, Relay::kRunners> cargo_;
    wire::Packet packet_;  // kept, since clearing one for each frame is slow
    FrameQueue arrived_;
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
    bool was_busy_ = false;
};

}  // namespace uroce::worker
