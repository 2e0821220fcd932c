// What a QP's requester and responder share, which both know as `qp_`. The name is that of a NIC's
// state for a QP, and has nothing to do with ibv_context.
#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <bitset>

#include "abi/commands.hpp"
#include "transport/environment.hpp"
#include "transport/pacer.hpp"

namespace uroce::transport {

// Fixed when the QP is created.
struct QpSetup {
    uint32_t number = 0;
    ibv_qp_type type = IBV_QPT_RC;
    PdId pd{};
    bool signal_all = false;
    uint64_t cookie = 0;
    abi::Ring send_ring;
    abi::Ring receive_ring;
    ReceiveQueue* srq = nullptr;
    const void* xrc_domain = nullptr;
    CompletionQueue* send_cq = nullptr;
    CompletionQueue* receive_cq = nullptr;
    RaiseEvent raise;
    Explain explain;
    const void* process = nullptr;  // see AddressHandle
};

class QpContext {
public:
    QpContext(Environment& env, QpSetup setup);

    // The control plane may read the state at any time.
    ibv_qp_state state() const { return state_.load(std::memory_order_relaxed); }
    void set_state(ibv_qp_state state) { state_.store(state, std::memory_order_relaxed); }
    bool is_reliable() const {
        return service == wire::Service::rc || service == wire::Service::xrc;
    }
    Accessor accessor() const { return {setup.pd, setup.number}; }
    wire::Mtu mtu() const { return wire::Mtu(attributes.path_mtu); }

    // The BTH fields that every packet to the peer has.
    wire::Headers headers(wire::Operation operation, wire::Psn psn) const {
        return {.opcode = wire::opcode(service, operation),
                .migrated = attributes.path_mig_state == IBV_MIG_MIGRATED,
                .destination_qp = wire::Qpn{attributes.dest_qp_num},
                .psn = psn};
    }

    // Builds a frame, and returns where its payload goes.
    wire::MutableBytes send(const addressing::Path& along, const wire::Headers& headers,
                            size_t payload_size, const void* sender) {
        const wire::OutgoingFrame& outgoing =
            env.frames.add(along.header, *along.next_hop, headers, payload_size, sender);
        ++counters.sent_pkts;
        counters.sent_bytes += outgoing.frame.size();
        return outgoing.payload;
    }
    // Counts and explains a packet that has no effect.
    [[gnu::cold]] void drop(Counter reason, const wire::Packet& packet);

    // Returns the entry. If the CQ has overrun there is none, and the QP is broken.
    abi::Cqe* complete(CompletionQueue& queue, abi::Cqe& completion, bool solicited) {
        completion.qpn = setup.number;
        if (!setup.xrc_domain) completion.qp_cookie = setup.cookie;
        completion.timestamp = env.now.time_since_epoch().count();
        abi::Cqe* entry = env.completions.add(queue, completion, solicited);
        if (entry) {
            ++(completion.flags & abi::kCqeSend ? completions.sends : completions.receives);
        } else {
            break_down(Breakdown::cq_overrun);
        }
        return entry;
    }

    // For errors that no completion can report.
    enum class Breakdown : uint8_t { cq_overrun, corrupt_send_queue };
    [[gnu::cold]] void break_down(Breakdown cause);
    // Makes the alternate path the primary one.
    void migrate();

    Environment& env;
    const QpSetup setup;
    const wire::Service service;
    ibv_qp_attr attributes{};
    addressing::Path path;
    addressing::Path alternate_path;
    QpCounters counters;
    abi::CompletionCounts completions{};
    Pacer pacer;
    Time next_cnp;
    // The recurring causes that have been explained, and until when that suffices. Each Counter has
    // a bit, and then each Verdict.
    std::bitset<kCounterNames.size() + 32> explained;
    Time explained_until;
    bool foreign_handle_explained = false;

private:
    std::atomic<ibv_qp_state> state_ = IBV_QPS_RESET;
};

}  // namespace uroce::transport
