// How large a queue is made. Programs come to depend on the spare room that a ConnectX gives by
// rounding up, so each size is at least what rdma-core's mlx5 provider would report.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

#include "abi/capabilities.hpp"

namespace uroce::objects {

// The caller has checked what is asked against `limits`. Rounding up stops at them.
uint32_t grant_cq_entries(uint32_t asked, const abi::Capabilities& limits);
ibv_srq_attr grant_srq(const ibv_srq_attr& asked, const abi::Capabilities& limits);
// These fill in their half of `granted`. `send_ops` is 0 for a QP without ibv_wr_* functions.
void grant_send_queue(ibv_qp_cap& granted, const ibv_qp_cap& asked, ibv_qp_type type,
                      uint64_t send_ops, const abi::Capabilities& limits);
void grant_receive_queue(ibv_qp_cap& granted, const ibv_qp_cap& asked,
                         const abi::Capabilities& limits);

uint32_t cq_ring_slots(uint32_t entries);
uint32_t send_stride(const ibv_qp_cap& granted);
uint32_t receive_stride(uint32_t sges);

}  // namespace uroce::objects
