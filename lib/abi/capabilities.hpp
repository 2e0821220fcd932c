// What one context may ask of a device. The names are ibv_query_device's.
#pragma once

#include <cstdint>

#include "abi/limits.hpp"

namespace uroce::abi {

// No one context can take more than half of a table that it shares with others.
struct Capabilities {
    uint64_t max_qp = kMaxQps / 2;
    uint64_t max_srq = kMaxSrqs / 2;
    uint64_t max_cq = kMaxCqs;
    uint64_t max_pd = kMaxPds;
    uint64_t max_ah = kMaxAhs / 2;
    uint64_t max_mr = kMaxKeys / 4;
    uint64_t max_mw = kMaxKeys / 4;
    uint64_t max_qp_wr = kMaxWorkRequests;
    uint64_t max_srq_wr = kMaxSrqWorkRequests;
    uint64_t max_cqe = kMaxCqEntries;
    uint64_t max_sge = kMaxSges;
    uint64_t max_inline_data = kMaxInlineData;
    uint64_t max_qp_rd_atom = kMaxReadsAndAtomics;
    uint64_t max_mr_size = UINT64_MAX;
};

using Capability = uint64_t Capabilities::*;

}  // namespace uroce::abi
