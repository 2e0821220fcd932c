// All that a QP knows of the world outside itself.
#pragma once

#include <atomic>
#include <deque>
#include <vector>

#include "addressing/path.hpp"
#include "base/rate_limit.hpp"
#include "base/slot_table.hpp"
#include "base/time.hpp"
#include "dma/queue.hpp"
#include "transport/built_frames.hpp"
#include "transport/completions.hpp"
#include "transport/counters.hpp"
#include "transport/dma_grace.hpp"
#include "transport/keys.hpp"
#include "transport/receive_queue.hpp"

namespace uroce::transport {

class Qp;

struct AddressHandle {
    uint32_t number = 0;
    PdId pd{};
    addressing::Path path;
    // A ConnectX never looks at the PD, so any QP of the handle's process may use it.
    const void* process = nullptr;
};

// One device's objects by number, shared by all its engines.
struct DeviceTables {
    DeviceTables() = default;

    SlotTable<Qp> qps{abi::kMaxQps, "QPs"};
    SlotTable<ReceiveQueue> srqs{abi::kMaxSrqs, "SRQs"};
    SlotTable<AddressHandle> address_handles{abi::kMaxAhs, "address handles"};
    KeyTable keys;
    mutable DmaGrace::Counts dma_counts;
    std::atomic<wire::Mtu> active_mtu{wire::Mtu(IBV_MTU_4096)};
    // ECN, CNPs and DCQCN. Set it before the first QP exists.
    bool congestion_control = true;
};

// A receive completion whose DMA write is outstanding, and may yet fail.
struct PendingReceive {
    const void* cursor;  // the ReceiveCursor that made it
    CompletionQueue* queue;
    abi::Cqe* entry;
};

// A response without a payload, such as an ACK, that was still due when its QP stopped answering.
struct OwedResponse {
    addressing::Path path;
    wire::Headers headers;
};

// What the QPs of one engine share.
struct Environment {
    Environment(const DeviceTables& tables, unsigned engine, BuiltFrames::Allocate allocate)
        : tables(tables),
          dma_grace(tables.dma_counts, engine),
          frames(std::move(allocate)),
          completions(engine) {}

    const DeviceTables& tables;
    Time now;
    // From programs' memory into frames, and the other way. Atomics count as writes.
    dma::Queue dma_reads;
    dma::Queue dma_writes;
    DmaGrace dma_grace;
    BuiltFrames frames;
    CompletionWriter completions;
    std::vector<PendingReceive> pending_receives;
    std::deque<OwedResponse> owed_responses;
    Counters counters;
    // Apart, so that routine losses can't hide a frame that will never be accepted.
    RateLimit drop_explanations;
    RateLimit recovery_explanations;

    bool can_send() { return dma_reads.has_room() && frames.make_room(); }
};

}  // namespace uroce::transport
