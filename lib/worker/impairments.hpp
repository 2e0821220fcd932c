// What fault rules and a rate-limited switch do to one device queue's frames. Off the data path
// otherwise.
#pragma once

#include <functional>
#include <map>

#include "worker/nic.hpp"

namespace uroce::worker {

class Impairments {
public:
    // A frame on its way: out to `target`, as NextHop has it, or else in.
    struct Journey {
        rte_mbuf* frame;
        std::optional<uint64_t> target;
        bool past_switch = false;
    };
    using Continue = std::function<void(const Journey&)>;

    Impairments(Nic& nic, transport::Counters& counters, Continue go_on)
        : nic_(nic), counters_(counters), go_on_(std::move(go_on)) {}
    Impairments(const Impairments&) = delete;
    ~Impairments();

    // Each takes over the frame, which goes on now, later or never.
    void apply_rules(Journey journey, fault::Passage passage, Time now);
    void queue_in_switch(rte_mbuf* frame, Time now);

    Time next_release() const { return held_.empty() ? kNever : held_.begin()->first; }
    void release_due(Time now);

private:
    static constexpr size_t kMostHeld = 1024;

    using HeldFrames = std::multimap<Time, Journey>;

    void apply(const fault::Hit& hit, Journey journey, const wire::Packet& packet, Time now);
    void record(const Journey& journey, std::string_view comment) const;
    std::optional<HeldFrames::iterator> hold(const Journey& journey, Time until);
    void release(HeldFrames::iterator held);
    void overtake(const Journey& journey);
    bool make_writable(rte_mbuf*& frame);

    Nic& nic_;
    transport::Counters& counters_;
    Continue go_on_;
    HeldFrames held_;
    // In each direction, the frame that waits for the next one to pass it.
    std::optional<HeldFrames::iterator> to_overtake_[2];
};

}  // namespace uroce::worker
