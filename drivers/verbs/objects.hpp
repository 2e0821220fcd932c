// The verbs objects that more than one file needs. Each extends the structure that programs see.
#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "verbs/context.hpp"
#include "verbs/queue_lock.hpp"
#include "verbs/receive_ring.hpp"
#include "verbs/send_ring.hpp"

namespace uroce::verbs {

struct Pd : ibv_pd {
    using Base = ibv_pd;
    // A parent domain has the handle of the PD that it wraps.
    Pd* wrapped = nullptr;
    ibv_td* thread_domain = nullptr;
    std::atomic<unsigned> parent_domains = 0;
    std::atomic<unsigned> users = 0;  // see PdUse
};

// Keeps a parent domain busy. The daemon does that for a PD, but knows of no parent domains.
struct EndPdUse {
    void operator()(Pd* pd) const { --pd->users; }
};
using PdUse = std::unique_ptr<Pd, EndPdUse>;

inline PdUse use(ibv_pd* pd) {
    if (!pd || !ours<Pd>(pd).wrapped) return nullptr;
    ++ours<Pd>(pd).users;
    return PdUse(&ours<Pd>(pd));
}

struct Xrcd : ibv_xrcd {
    using Base = ibv_xrcd;
    abi::Handle handle = 0;
};

struct Ah : ibv_ah {
    using Base = ibv_ah;
    uint32_t key = 0;
    ibv_ah_attr attributes{};
};

// The size that a program is told of. Under --strict that is what it asked for, so that going by
// it never uses the spare room.
inline uint32_t reported(uint32_t asked, uint32_t granted) {
    return abi::setting(abi::kStrictVariable) == "1" ? std::min(asked, granted) : granted;
}

struct Srq : ibv_srq {
    using Base = ibv_srq;
    Acknowledgements async_acknowledgements() { return {mutex, cond, events_completed}; }

    std::optional<uint32_t> number;  // if it is for XRC
    uint32_t async_events_handed_out = 0;

    QueueLock lock;
    uint32_t asked = 0;
    ibv_srq_attr size{};  // as reported
    ReceiveRing<Context> receives;
};

struct Qp : abi::QpEx {
    using Base = ibv_qp_ex;

    // One thread may change the state while another posts.
    ibv_qp_state state() { return std::atomic_ref(qp_base.state).load(std::memory_order_relaxed); }
    void set_state(ibv_qp_state to) {
        std::atomic_ref(qp_base.state).store(to, std::memory_order_relaxed);
    }
    Acknowledgements async_acknowledgements() {
        return {qp_base.mutex, qp_base.cond, qp_base.events_completed};
    }

    Context* owner = nullptr;
    uint32_t async_events_handed_out = 0;
    unsigned worker = 0;
    ibv_qp_cap capacities{};  // as reported
    bool signals_all = false;
    PdUse pd_use;
    // Keeps what follows a modify or a query in the daemon's order. Posts and polls never take it.
    std::mutex state_lock;
    std::atomic<bool> was_reset = false;

    // Held from ibv_wr_start to ibv_wr_complete, while the program's own code runs. So only a post
    // to this send queue takes it.
    QueueLock send_lock;
    int batch_error = 0;
    bool early_send_explained = false;
    SendRing<Context> sends;

    QueueLock receive_lock;
    bool early_receive_explained = false;
    ReceiveRing<Context> receives;

    // Each count is under the lock of its CQ.
    abi::CompletionCounts polled{};
};

void add_extended_ops(Qp& qp);

}  // namespace uroce::verbs
