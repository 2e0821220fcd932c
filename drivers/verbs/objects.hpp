// The verbs objects that more than one file needs. Each extends the structure that programs see.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "verbs/context.hpp"
#include "verbs/queue_lock.hpp"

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
    abi::Handle pd_handle = 0;
    ibv_ah_attr attributes{};
};

// The producing side of a receive queue or an SRQ.
struct ReceiveRing {
    abi::Ring ring;
    uint32_t max_sge = 0;
    uint32_t produced = 0;
    // Up to here the slots are free again.
    std::atomic<uint32_t> freed = 0;
    QueueLock lock;
};

struct Srq : ibv_srq {
    using Base = ibv_srq;
    ReceiveRing receives;
    std::optional<uint32_t> number;  // if it is for XRC
};

struct Qp : ibv_qp_ex {
    using Base = ibv_qp_ex;

    Context* owner = nullptr;
    unsigned worker = 0;
    ibv_qp_cap capacities{};
    bool signals_all = false;
    uint32_t opcodes = 0;  // a bit for each ibv_wr_opcode that its type has

    abi::Ring sends;
    uint32_t posted = 0;
    uint32_t drafted = 0;  // ahead of `posted` while a batch is being built
    int batch_error = 0;
    std::unique_ptr<uint64_t[]> wr_ids;
    QueueLock send_lock;
    // Whoever polls writes this.
    alignas(abi::kCacheLine) std::atomic<uint32_t> sends_freed = 0;

    ReceiveRing receives;
    PdUse pd_use;
};

uint32_t opcodes_of(ibv_qp_type type);
void add_extended_ops(Qp& qp);

}  // namespace uroce::verbs
