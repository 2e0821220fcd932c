// What each ibv_wr_opcode means. The verbs library, the requester and the responder all read this
// table. Which QP types offer an opcode follows from wire/opcode.hpp.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>

#include "abi/flush.hpp"
#include "wire/opcode.hpp"

namespace uroce::abi {

constexpr wire::Service service_of(ibv_qp_type type) {
    switch (type) {
    case IBV_QPT_RC: return wire::Service::rc;
    case IBV_QPT_UC: return wire::Service::uc;
    case IBV_QPT_UD: return wire::Service::ud;
    default: return wire::Service::xrc;
    }
}

struct WrOpcode {
    ibv_wc_opcode completion = IBV_WC_SEND;
    // The operation for a message of one packet, and those for a longer one.
    wire::Operation only{}, first{}, middle{}, last{};
    // A local operation, such as a bind, sends nothing.
    bool is_local = false;

    // The rest is filled in from the tables.
    uint64_t send_ops_flag = 0;
    wire::Kind kind = wire::Kind::unknown;
    // Whether the bytes of the SGEs leave in the request, or come back in the response.
    bool gathers = false;
    bool scatters = false;

    constexpr bool awaits_response() const { return wire::describe(kind).has_own_response(); }
    constexpr wire::Operation operation(bool is_first, bool is_last) const {
        if (is_first) return is_last ? only : first;
        return is_last ? last : middle;
    }
    constexpr bool is_offered_by(wire::Service service) const {
        if (is_local) return service != wire::Service::ud;
        return kind != wire::Kind::unknown && wire::describe(opcode(service, only)).kind == kind;
    }
};

// By ibv_wr_opcode. The last entry stands for every unknown one.
inline constexpr auto kWrOpcodes = [] {
    using enum wire::Operation;
    struct Row {
        unsigned opcode;
        uint64_t send_ops_flag;
        WrOpcode meaning;
    };
    constexpr Row rows[] = {
        {IBV_WR_SEND,
         IBV_QP_EX_WITH_SEND,
         {IBV_WC_SEND, send_only, send_first, send_middle, send_last}},
        {IBV_WR_SEND_WITH_IMM,
         IBV_QP_EX_WITH_SEND_WITH_IMM,
         {IBV_WC_SEND, send_only_immediate, send_first, send_middle, send_last_immediate}},
        {IBV_WR_SEND_WITH_INV,
         IBV_QP_EX_WITH_SEND_WITH_INV,
         {IBV_WC_SEND, send_only_invalidate, send_first, send_middle, send_last_invalidate}},
        {IBV_WR_RDMA_WRITE,
         IBV_QP_EX_WITH_RDMA_WRITE,
         {IBV_WC_RDMA_WRITE, write_only, write_first, write_middle, write_last}},
        {IBV_WR_RDMA_WRITE_WITH_IMM,
         IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM,
         {IBV_WC_RDMA_WRITE, write_only_immediate, write_first, write_middle,
          write_last_immediate}},
        {IBV_WR_RDMA_READ, IBV_QP_EX_WITH_RDMA_READ, {IBV_WC_RDMA_READ, read_request}},
        {IBV_WR_ATOMIC_CMP_AND_SWP,
         IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP,
         {IBV_WC_COMP_SWAP, compare_swap}},
        {IBV_WR_ATOMIC_FETCH_AND_ADD,
         IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD,
         {IBV_WC_FETCH_ADD, fetch_add}},
        {IBV_WR_ATOMIC_WRITE, IBV_QP_EX_WITH_ATOMIC_WRITE, {IBV_WC_ATOMIC_WRITE, atomic_write}},
        {kWrFlush, kQpExWithFlush, {kWcFlush, flush}},
        {IBV_WR_LOCAL_INV,
         IBV_QP_EX_WITH_LOCAL_INV,
         {.completion = IBV_WC_LOCAL_INV, .is_local = true}},
        {IBV_WR_BIND_MW, IBV_QP_EX_WITH_BIND_MW, {.completion = IBV_WC_BIND_MW, .is_local = true}},
    };

    std::array<WrOpcode, 32> table{};
    for (const Row& row : rows) {
        WrOpcode& entry = table[row.opcode] = row.meaning;
        entry.send_ops_flag = row.send_ops_flag;
        if (entry.is_local) continue;
        entry.kind = wire::describe(opcode(wire::Service::rc, entry.only)).kind;
        entry.gathers = !entry.awaits_response();
        entry.scatters = wire::describe(entry.kind).response_has_data;
    }
    return table;
}();

constexpr const WrOpcode& wr_opcode(uint32_t opcode) {
    return kWrOpcodes[opcode < kWrOpcodes.size() ? opcode : kWrOpcodes.size() - 1];
}

// The access flags that a responder's QP and memory region need for a request. 0 if there are none.
constexpr uint32_t remote_access_for(wire::Kind kind, uint32_t feth) {
    switch (kind) {
    case wire::Kind::write:
    case wire::Kind::atomic_write: return IBV_ACCESS_REMOTE_WRITE;
    case wire::Kind::read: return IBV_ACCESS_REMOTE_READ;
    case wire::Kind::atomic: return IBV_ACCESS_REMOTE_ATOMIC;
    case wire::Kind::flush: return Feth::decode(feth).access();
    default: return 0;
    }
}

}  // namespace uroce::abi
