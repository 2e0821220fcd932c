#include "objects/queue_sizes.hpp"

#include <algorithm>
#include <bit>

#include "abi/rings.hpp"
#include "base/round_up.hpp"

namespace uroce::objects {
namespace {

// A ConnectX's WQE is made of 16-byte segments, and a send WQE fills whole 64-byte blocks.
constexpr uint32_t kSegment = 16;
constexpr uint32_t kBlock = 64;
constexpr uint32_t kInlineHeader = 4;
// Every send slot has room for this much inline data, which the worker reads with no system call.
constexpr uint32_t kSmallPayload = 5 * abi::kCacheLine - sizeof(abi::SendWqe);

uint32_t within(uint32_t size, uint64_t limit) { return std::min<uint64_t>(size, limit); }

// A ConnectX keeps one slot of a CQ or an SRQ free, so asking for a power of two gives nearly twice
// as many.
uint32_t beside_a_free_slot(uint32_t asked) {
    return std::max(std::bit_ceil(asked + 1) - 1, std::bit_ceil(asked));
}

// The bytes that come before the data in the largest send WQE of a ConnectX's QP.
uint32_t send_wqe_header(ibv_qp_type type, uint64_t send_ops) {
    constexpr uint64_t kWindows = IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV;
    constexpr uint64_t kAtomics =
        IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
    constexpr uint64_t kRdma =
        IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ;
    if (type == IBV_QPT_UD) return 4 * kSegment;
    uint32_t segments = 1;
    if (send_ops & kRdma) segments = 2;
    if (send_ops & kAtomics) segments = 3;
    if (send_ops == 0 || (send_ops & kWindows)) segments = 12;
    return (segments + (type == IBV_QPT_XRC_SEND)) * kSegment;
}

}  // namespace

uint32_t grant_cq_entries(uint32_t asked, const abi::Capabilities& limits) {
    return within(beside_a_free_slot(asked), limits.max_cqe);
}

ibv_srq_attr grant_srq(const ibv_srq_attr& asked, const abi::Capabilities& limits) {
    // One segment links the WQE to the next.
    return {within(beside_a_free_slot(asked.max_wr), limits.max_srq_wr),
            within(std::bit_ceil(std::max(asked.max_sge, 1U) + 1) - 1, limits.max_sge)};
}

void grant_send_queue(ibv_qp_cap& granted, const ibv_qp_cap& asked, ibv_qp_type type,
                      uint64_t send_ops, const abi::Capabilities& limits) {
    granted.max_send_sge = std::max(asked.max_send_sge, 1U);
    const uint32_t header = send_wqe_header(type, send_ops);
    const uint32_t data =
        std::max(granted.max_send_sge * kSegment, asked.max_inline_data + kInlineHeader);
    const uint32_t wqe = round_up(header + data, kBlock);

    granted.max_inline_data =
        within(std::max(wqe - header - kInlineHeader, kSmallPayload), limits.max_inline_data);
    // mlx5 rounds up the queue's bytes. Programs create one QP with the sizes that the last was
    // granted, so a size that fits exactly must not grow again.
    const uint32_t asked_wr = asked.max_send_wr;
    const uint32_t fitting = std::bit_ceil(asked_wr * wqe) / wqe;
    granted.max_send_wr =
        within(fitting == asked_wr ? fitting : std::max(fitting, std::bit_ceil(asked_wr)),
               limits.max_qp_wr);
}

void grant_receive_queue(ibv_qp_cap& granted, const ibv_qp_cap& asked,
                         const abi::Capabilities& limits) {
    const uint32_t sges = std::bit_ceil(asked.max_recv_sge);
    granted.max_recv_sge = within(sges, limits.max_sge);
    // mlx5 makes the queue at least one block long.
    if (asked.max_recv_wr > 0)
        granted.max_recv_wr =
            within(std::max(std::bit_ceil(asked.max_recv_wr), kBlock / (sges * kSegment)),
                   limits.max_qp_wr);
}

// The extra slots hold the entries of destroyed QPs, until enough have gathered to pay for sweeping
// the whole ring. A short ring is cheap to sweep every time.
uint32_t cq_ring_slots(uint32_t entries) {
    constexpr uint32_t kShort = 256;
    return entries <= kShort ? entries : entries + entries / 2;
}

uint32_t send_stride(const ibv_qp_cap& granted) {
    const uint32_t sges = granted.max_send_sge * sizeof(ibv_sge);
    const uint32_t body = std::max({sges, granted.max_inline_data, kSmallPayload});
    return round_up(sizeof(abi::SendWqe) + body, abi::kCacheLine);
}

uint32_t receive_stride(uint32_t sges) { return sizeof(abi::ReceiveWqe) + sges * sizeof(ibv_sge); }

}  // namespace uroce::objects
