// The whole shared-memory protocol between a program and the workers.
//
// A ring has one producer and one consumer. Indices run free and wrap at 2^32; capacities are
// powers of two. A worker trusts nothing that it reads here.
#pragma once

#include <infiniband/verbs.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "abi/limits.hpp"

namespace uroce::abi {

inline constexpr size_t kCacheLine = 64;

// A place in a context's arena, which is a list of shared files. See MapChunk.
struct Location {
    uint32_t chunk;
    uint64_t offset;
};

struct RingHeader {
    alignas(kCacheLine) std::atomic<uint32_t> produced;
    // In a CQ: the entries before this have had their event.
    std::atomic<uint32_t> notified;
    // A program ignores it in a QP's own queues, whose slots come free as it polls completions.
    // In a CQ it includes the entries that a destroyed QP has left in the ring.
    alignas(kCacheLine) std::atomic<uint32_t> consumed;
    // While set, whoever posts to this work queue must ring the doorbell.
    alignas(kCacheLine) std::atomic<uint32_t> doorbell_wanted;
};

// A RingHeader, followed by `capacity` slots of `stride` bytes.
struct RingLayout {
    Location location;
    uint32_t capacity;
    uint32_t stride;

    size_t size() const { return sizeof(RingHeader) + size_t{capacity} * stride; }
};

// One side's private view of a ring.
class Ring {
public:
    Ring() = default;
    Ring(uint8_t* memory, const RingLayout& layout)
        : memory_(memory), capacity_(layout.capacity), stride_(layout.stride) {}

    explicit operator bool() const { return memory_ != nullptr; }
    RingHeader& header() const { return *reinterpret_cast<RingHeader*>(memory_); }
    uint32_t capacity() const { return capacity_; }
    uint32_t stride() const { return stride_; }
    uint8_t* slot(uint32_t index) const {
        return memory_ + sizeof(RingHeader) + size_t{index & (capacity_ - 1)} * stride_;
    }

    // Each slot was last used on another core, and a miss costs more than a small message does.
    static constexpr uint32_t kLookahead = 8;
    void prefetch_to_read(uint32_t next, uint32_t produced) const {
        if (produced - next > kLookahead) prefetch<0>(next + kLookahead);
    }
    void prefetch_first(uint32_t next, uint32_t produced) const {
        for (uint32_t i = 0; i <= kLookahead && next + i != produced; ++i) prefetch<0>(next + i);
    }
    void prefetch_to_write(uint32_t next) const { prefetch<1>(next + kLookahead); }

    // Publishes work requests. A worker polls the queues that were busy lately, and asks for a
    // doorbell on the rest, so a steady sender never rings.
    bool publish_needs_doorbell(uint32_t produced) const {
        header().produced.store(produced);
        return header().doorbell_wanted.load() && header().doorbell_wanted.exchange(0);
    }

private:
    template <int Writing>
    void prefetch(uint32_t index) const {
        __builtin_prefetch(slot(index), Writing);
        __builtin_prefetch(slot(index) + std::min<size_t>(stride_ - 1, kCacheLine), Writing);
    }

    uint8_t* memory_ = nullptr;
    uint32_t capacity_ = 0;
    uint32_t stride_ = 0;
};

// Names the QPs that have work. A context has one for each worker, side by side.
struct Doorbell {
    alignas(kCacheLine) std::atomic<uint64_t> top;
    std::atomic<uint32_t> worker_asleep;
    // In the first doorbell alone. While set, each post starts with a Consult command.
    alignas(kCacheLine) std::atomic<uint32_t> posts_may_fail;
    alignas(kCacheLine) std::atomic<uint64_t> middle[64];
    std::atomic<uint64_t> leaves[64 * 64];

    // If this returns true, the caller writes to the worker's eventfd.
    bool ring_needs_wake(uint32_t qpn) {
        const uint32_t index = qpn % kMaxQps;
        leaves[index / 64].fetch_or(1ULL << index % 64);
        middle[index / 4096].fetch_or(1ULL << index / 64 % 64);
        top.fetch_or(1ULL << index / 4096);
        return worker_asleep.load() && worker_asleep.exchange(0);
    }

    bool is_rung() const { return top.load() != 0; }

    // Calls `rung` with QPN % kMaxQps for each QP rung since the last time.
    template <class Function>
    void collect(Function rung) {
        if (!is_rung()) return;
        const auto each_bit = [](std::atomic<uint64_t>& word, uint32_t index, auto visit) {
            for (uint64_t bits = word.exchange(0); bits != 0; bits &= bits - 1)
                visit(index * 64 + std::countr_zero(bits));
        };
        each_bit(top, 0, [&](uint32_t i) {
            each_bit(middle[i], i, [&](uint32_t j) { each_bit(leaves[j], j, rung); });
        });
    }
};
static_assert(sizeof(Doorbell::leaves) * 8 == kMaxQps);

enum SendFlag : uint8_t {
    kSendFence = IBV_SEND_FENCE,
    kSendSignaled = IBV_SEND_SIGNALED,
    kSendSolicited = IBV_SEND_SOLICITED,
    // The slot holds the payload. With no SGEs this is IBV_SEND_INLINE. With SGEs the verbs
    // library has copied it, to spare the worker a system call, and their keys are still checked.
    kSendInline = IBV_SEND_INLINE,
};

// A send queue slot: this, then `sge_count` ibv_sge, then any inline data.
struct SendWqe {
    struct Rdma {
        uint64_t address;
        uint32_t rkey;
        uint64_t swap_or_add;  // or the bytes of an ATOMIC WRITE
        uint64_t compare;
    };
    struct Datagram {
        uint32_t ah_key;
        uint32_t qpn;
        uint32_t qkey;
    };
    struct Bind {
        uint64_t address;
        uint64_t length;
        uint32_t region_key;
        uint32_t window_key;  // its low byte is ignored
        uint32_t access;
        uint32_t window_type;  // the ibv_mw_type that the verb is meant for
    };

    uint8_t opcode;  // ibv_wr_opcode
    uint8_t flags;
    uint16_t sge_count;
    uint32_t length;     // of the whole payload, saturated
    uint32_t immediate;  // or the key to invalidate, a window's new key, or the FETH
    uint32_t srq_number;
    union {
        Rdma rdma;
        Datagram datagram;
        Bind bind;
    };
};
static_assert(sizeof(SendWqe) + sizeof(ibv_sge) == kCacheLine);

// A receive queue slot: this, then `sge_count` ibv_sge.
struct ReceiveWqe {
    uint64_t wr_id;
    uint32_t sge_count;
};

enum CqeFlag : uint8_t {
    kCqeSend = 1 << 0,
    // Scatter to CQE: the poller copies `byte_len` bytes from `payload` to `target`.
    kCqeInlineScatter = 1 << 1,
};

// Packed, so that a completion without a payload fills one cache line.
struct [[gnu::packed]] ScatterTarget {
    static constexpr unsigned kAddressBits = 48;
    uint64_t address : kAddressBits;
    uint32_t region : 24;  // the top bits of its key
};

struct alignas(kCacheLine) Cqe {
    uint64_t wr_id;      // with kCqeSend, the send queue index instead
    uint64_t qp_cookie;  // 0 for a receive from an XRC SRQ
    uint64_t timestamp;  // CLOCK_MONOTONIC, in nanoseconds
    uint32_t byte_len;
    uint32_t immediate;  // or the invalidated key
    uint32_t qpn;
    uint32_t source_qpn;
    uint8_t status;    // ibv_wc_status
    uint8_t opcode;    // ibv_wc_opcode
    uint8_t wc_flags;  // ibv_wc_flags
    uint8_t flags;
    // How a received message arrived.
    uint16_t vlan;  // 0xffff if untagged
    uint8_t gid_index;
    uint8_t network_type;  // wire::NetworkType
    uint8_t priority;
    uint8_t source_mac[6];

    ScatterTarget target;
    // As much as a ConnectX carries. Programs count on a longer message landing without a poll.
    uint8_t payload[32];
};
static_assert(sizeof(Cqe) == 2 * kCacheLine);

// How many entries a QP has put in its CQs since it was created.
struct CompletionCounts {
    uint32_t sends;
    uint32_t receives;
};

enum class Armed : uint32_t { no, solicited, any };

struct CqHeader {
    // The program raises it; the worker that sends the event resets it. If entries are waiting
    // already, the program also rings the doorbell of the QP that one of them names.
    alignas(kCacheLine) std::atomic<Armed> armed;
};

// A CQ has a header, and one ring of Cqe for each worker.
struct CqLayout {
    Location header;
    RingLayout rings[kMaxWorkers];
};

// One message on a completion channel or on a context's async descriptor.
struct Event {
    uint64_t cookie;  // that of the CQ, QP or SRQ; 0 for the port and the device
    uint32_t type;    // ibv_event_type; unused on a completion channel
    uint32_t round;   // the daemon's own
};

}  // namespace uroce::abi
