// A queue pair: its state machine, and the checks that come before either half sees a packet.
#pragma once

#include <algorithm>
#include <map>

#include "transport/qp_context.hpp"
#include "transport/requester.hpp"
#include "transport/responder.hpp"

namespace uroce::transport {

// An ibv_modify_qp call, with the paths that its address vectors resolved to.
struct Modification {
    ibv_qp_attr attributes{};
    uint32_t mask = 0;
    addressing::Path path;
    addressing::Path alternate_path;
};

// Belongs to one Engine, and is used only through it.
class Qp {
public:
    Qp(Environment& env, unsigned engine, QpSetup setup);

    ibv_qp_type type() const { return context_.setup.type; }
    ibv_qp_state state() const { return context_.state(); }
    // Only while its engine is not running.
    const QpCounters& counters() const { return context_.counters; }
    abi::ModifyQp::Reply progress();

    const uint32_t number;
    const unsigned engine;  // its index among the device's

private:
    friend class Engine;

    void modify(const Modification& change);
    void check_migration(const Modification& change) const;
    ibv_qp_attr query();
    void notify_of_unpolled();

    void receive(const wire::Packet& packet, uint8_t gid_index);
    bool admits(const wire::Packet& packet, const wire::OpcodeInfo& info);
    bool serves(wire::Opcode opcode, const wire::OpcodeInfo& info) const;
    bool follows_path(const wire::Packet& packet);
    bool transmit(unsigned quantum);
    bool transmit_paced(unsigned quantum);
    bool is_held_by_pacer() const { return context_.pacer.next_send() > context_.env.now; }
    bool has_requests() { return !is_held_by_pacer() && requester_.has_work(); }
    // Acknowledgements are never paced.
    bool has_work() {
        if (is_held_by_pacer()) return responder_.owes_only_acknowledgement();
        return responder_.has_work() || requester_.has_work();
    }
    Time deadline() const {
        return std::min(requester_.deadline(),
                        is_held_by_pacer() ? context_.pacer.next_send() : kNever);
    }
    void on_copies_done();
    // Asks the program to ring for new work. False if some came before it could know.
    bool request_doorbell();

    QpContext context_;
    Requester requester_;
    Responder responder_;
    bool established_ = false;
    bool reports_drain_ = false;
    bool peer_is_armed_ = false;

    // The engine's bookkeeping.
    using Timers = std::multimap<Time, Qp*>;
    bool ready_ = false;
    bool active_ = false;
    bool polled_ = false;
    Qp* previous_ready_ = nullptr;
    Qp* next_ready_ = nullptr;
    Qp* next_active_ = nullptr;
    // Empty while the node is in the engine's timers, at `timer_`. Reusing it avoids allocation.
    Timers::node_type idle_timer_;
    Timers::iterator timer_;
};

}  // namespace uroce::transport
