// What one context may ask of a device. A `limit` rule lowers these.
#pragma once

#include <cstdint>
#include <string_view>
#include <utility>

#include "abi/limits.hpp"

namespace uroce::fault {

// No one context can take more than half of a table that it shares with others.
struct Limits {
    uint64_t max_qp = abi::kMaxQps / 2;
    uint64_t max_srq = abi::kMaxSrqs / 2;
    uint64_t max_cq = abi::kMaxCqs;
    uint64_t max_pd = abi::kMaxPds;
    uint64_t max_ah = abi::kMaxAhs / 2;
    uint64_t max_mr = abi::kMaxKeys / 4;
    uint64_t max_mw = abi::kMaxKeys / 4;
    uint64_t max_qp_wr = abi::kMaxWorkRequests;
    uint64_t max_srq_wr = abi::kMaxSrqWorkRequests;
    uint64_t max_cqe = abi::kMaxCqEntries;
    uint64_t max_sge = abi::kMaxSges;
    uint64_t max_inline_data = abi::kMaxInlineData;
    uint64_t max_qp_rd_atom = abi::kMaxReadsAndAtomics;
    uint64_t max_mr_size = UINT64_MAX;
};

using Limit = uint64_t Limits::*;

inline constexpr std::pair<std::string_view, Limit> kLimitNames[] = {
    {"max_qp", &Limits::max_qp},
    {"max_srq", &Limits::max_srq},
    {"max_cq", &Limits::max_cq},
    {"max_pd", &Limits::max_pd},
    {"max_ah", &Limits::max_ah},
    {"max_mr", &Limits::max_mr},
    {"max_mw", &Limits::max_mw},
    {"max_qp_wr", &Limits::max_qp_wr},
    {"max_srq_wr", &Limits::max_srq_wr},
    {"max_cqe", &Limits::max_cqe},
    {"max_sge", &Limits::max_sge},
    {"max_inline_data", &Limits::max_inline_data},
    {"max_qp_rd_atom", &Limits::max_qp_rd_atom},
    {"max_mr_size", &Limits::max_mr_size},
};

}  // namespace uroce::fault
