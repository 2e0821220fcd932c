// One worker's share of one device: moves frames between the port and the transport.
#pragma once

#include <array>
#include <map>

#include "base/rate_limit.hpp"
#include "transport/engine.hpp"
#include "worker/impairments.hpp"
#include "worker/nic.hpp"

namespace uroce::worker {

class Worker;

// Used only on its worker, or inside Worker::call.
class Lane {
public:
    Lane(Nic& nic, Worker& worker);
    Lane(const Lane&) = delete;
    ~Lane();

    // Receives a burst, then sends one. Returns whether there was anything to do.
    bool turn(Time now);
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
    Duration busy_time() const { return busy_time_; }

    // For the control plane.
    void send(wire::Bytes frame, uint64_t target);
    void set_filter(std::shared_ptr<const addressing::ReceiveFilter> filter) {
        filter_ = std::move(filter);
    }
    void set_members(const wire::Gid& group, GroupMembers members);

private:
    // Enough to share a system call's cost, and few enough to stay in the cache.
    static constexpr size_t kBurst = 64;
    static constexpr size_t kMostReceived = 4 * kBurst;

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
    bool hand_over(unsigned worker, FrameRing Lane::* ring, rte_mbuf* frame);
    bool accept(rte_mbuf* frame, const wire::Packet& packet);
    void deliver_and_record(transport::Qp& qp, rte_mbuf* frame, const wire::Packet& packet,
                            uint8_t gid_index);
    void record_arrival(rte_mbuf* frame, std::string_view comment);
    [[gnu::cold]] Outcome drop(transport::Counter reason, rte_mbuf* frame);

    // Sending, in lane.cpp.
    bool transmit();
    void refill();
    void emit(rte_mbuf* frame, uint64_t target);
    void route(rte_mbuf* frame, uint64_t target);
    void write_port();
    void discard(transport::Counter reason, rte_mbuf* frame);

    Nic& nic_;
    Worker& worker_;
    const std::optional<unsigned> queue_;
    const bool port_is_internal_;
    transport::Engine engine_;
    std::shared_ptr<const addressing::ReceiveFilter> filter_;
    std::map<wire::Gid, GroupMembers> groups_;

    // Lent to the engine. The first `spent_` have been sent, and need replacing.
    std::array<rte_mbuf*, transport::FrameBatch::kCapacity> buffers_{};
    size_t spent_ = buffers_.size();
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
    bool was_busy_ = false;
};

}  // namespace uroce::worker
