// For programs that use libibverbs, such as `uroce peer` and the tests: owners for its objects,
// and the steps that connect a QP. Every failure throws.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <memory>
#include <string_view>

#include "base/error.hpp"

namespace verbs {

template <auto destroy>
struct Destroy {
    template <class T>
    void operator()(T* object) const {
        destroy(object);
    }
};
using Context = std::unique_ptr<ibv_context, Destroy<ibv_close_device>>;
using Pd = std::unique_ptr<ibv_pd, Destroy<ibv_dealloc_pd>>;
using Mr = std::unique_ptr<ibv_mr, Destroy<ibv_dereg_mr>>;
using Channel = std::unique_ptr<ibv_comp_channel, Destroy<ibv_destroy_comp_channel>>;
using Cq = std::unique_ptr<ibv_cq, Destroy<ibv_destroy_cq>>;
using Srq = std::unique_ptr<ibv_srq, Destroy<ibv_destroy_srq>>;
using Qp = std::unique_ptr<ibv_qp, Destroy<ibv_destroy_qp>>;
using Ah = std::unique_ptr<ibv_ah, Destroy<ibv_destroy_ah>>;

inline constexpr uint8_t kPort = 1;
inline constexpr uint32_t kQkey = 0x11111111;
inline constexpr uint32_t kGrhSize = sizeof(ibv_grh);
inline constexpr int kAllAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                                  IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;

// For the verbs that return an errno value, or -1 with errno set.
inline void must(int result, std::string_view action) {
    if (result > 0) errno = result;
    if (result != 0) uroce::check(-1, action);
}

// For the verbs that return an object.
template <class T>
T* must(T* object, std::string_view action) {
    if (!object) uroce::check(-1, action);
    return object;
}

// With no name, the first device.
inline Context open_device(std::string_view name = {}) {
    const std::unique_ptr<ibv_device*[], Destroy<ibv_free_device_list>> devices(
        must(ibv_get_device_list(nullptr), "list the devices"));
    for (size_t i = 0; devices[i]; ++i) {
        if (name.empty() || name == ibv_get_device_name(devices[i]))
            return Context(must(ibv_open_device(devices[i]), "open the device"));
    }
    uroce::fail(ENODEV, "no RDMA device {}", name);
}

inline ibv_port_attr query_port(ibv_context* context) {
    ibv_port_attr port{};
    must(ibv_query_port(context, kPort, &port), "query the port");
    return port;
}

inline ibv_gid query_gid(ibv_context* context, int index) {
    ibv_gid gid{};
    must(ibv_query_gid(context, kPort, index, &gid), "query the GID");
    return gid;
}

constexpr uint32_t bytes_of(ibv_mtu mtu) { return 128U << mtu; }

inline Pd alloc_pd(ibv_context* context) {
    return Pd(must(ibv_alloc_pd(context), "allocate a PD"));
}

inline Mr reg_mr(ibv_pd* pd, void* address, size_t length, int access = kAllAccess) {
    return Mr(must(ibv_reg_mr(pd, address, length, access), "register memory"));
}

inline Channel create_channel(ibv_context* context) {
    return Channel(must(ibv_create_comp_channel(context), "create a completion channel"));
}

inline Cq create_cq(ibv_context* context, int entries, ibv_comp_channel* channel = nullptr) {
    return Cq(must(ibv_create_cq(context, entries, nullptr, channel, 0), "create a CQ"));
}

inline Srq create_srq(ibv_pd* pd, uint32_t entries, uint32_t sges = 1) {
    ibv_srq_init_attr attributes{.attr = {.max_wr = entries, .max_sge = sges}};
    return Srq(must(ibv_create_srq(pd, &attributes), "create an SRQ"));
}

inline Qp create_qp(ibv_pd* pd, ibv_cq* cq, ibv_qp_type type = IBV_QPT_RC,
                    ibv_qp_cap capacity = {16, 16, 1, 1, 0}, ibv_srq* srq = nullptr) {
    ibv_qp_init_attr attributes{
        .send_cq = cq, .recv_cq = cq, .srq = srq, .cap = capacity, .qp_type = type};
    return Qp(must(ibv_create_qp(pd, &attributes), "create a QP"));
}

// What one end tells the other.
struct Endpoint {
    ibv_gid gid;
    uint32_t qpn;
    uint32_t psn = 0;
};

// The local end's choices.
struct Path {
    int gid_index = 0;
    ibv_mtu mtu = IBV_MTU_1024;
    uint32_t psn = 0;
    uint8_t timeout = 16;
    uint8_t retries = 7;
    uint8_t rnr_retries = 7;
    uint8_t rnr_timer = 12;
    uint8_t reads_and_atomics = 16;
    uint8_t traffic_class = 0;
    int access = kAllAccess;
    uint32_t flow_label = 0;
    uint8_t hop_limit = 64;
    uint8_t service_level = 0;
};

inline ibv_ah_attr address_of(const ibv_gid& gid, const Path& path) {
    return {.grh = {.dgid = gid,
                    .flow_label = path.flow_label,
                    .sgid_index = static_cast<uint8_t>(path.gid_index),
                    .hop_limit = path.hop_limit,
                    .traffic_class = path.traffic_class},
            .sl = path.service_level,
            .is_global = 1,
            .port_num = kPort};
}

inline Ah create_ah(ibv_pd* pd, const ibv_gid& gid, const Path& path = {}) {
    ibv_ah_attr address = address_of(gid, path);
    return Ah(must(ibv_create_ah(pd, &address), "create an address handle"));
}

// Takes a QP from RESET to RTS, or to RTR if it only receives. UD ignores the peer.
inline void connect(ibv_qp* qp, const Endpoint& peer, const Path& path = {}) {
    ibv_qp_attr attributes{.path_mtu = path.mtu,
                           .qkey = kQkey,
                           .rq_psn = peer.psn,
                           .sq_psn = path.psn,
                           .dest_qp_num = peer.qpn,
                           .qp_access_flags = static_cast<unsigned>(path.access),
                           .ah_attr = address_of(peer.gid, path),
                           .max_rd_atomic = path.reads_and_atomics,
                           .max_dest_rd_atomic = path.reads_and_atomics,
                           .min_rnr_timer = path.rnr_timer,
                           .port_num = kPort,
                           .timeout = path.timeout,
                           .retry_cnt = path.retries,
                           .rnr_retry = path.rnr_retries};
    const bool reliable = qp->qp_type != IBV_QPT_UC && qp->qp_type != IBV_QPT_UD;
    const auto move_to = [&](ibv_qp_state state, std::string_view action, int always,
                             int if_connected, int if_reliable) {
        attributes.qp_state = state;
        const int mask = IBV_QP_STATE | always | (qp->qp_type != IBV_QPT_UD ? if_connected : 0) |
                         (reliable ? if_reliable : 0);
        must(ibv_modify_qp(qp, &attributes, mask), action);
    };
    move_to(IBV_QPS_INIT, "move a QP to INIT",
            IBV_QP_PKEY_INDEX | IBV_QP_PORT | (qp->qp_type == IBV_QPT_UD ? IBV_QP_QKEY : 0),
            IBV_QP_ACCESS_FLAGS, 0);
    move_to(IBV_QPS_RTR, "move a QP to RTR", 0,
            IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
            qp->qp_type == IBV_QPT_XRC_SEND ? 0 : IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    if (qp->qp_type == IBV_QPT_XRC_RECV) return;
    move_to(IBV_QPS_RTS, "move a QP to RTS", IBV_QP_SQ_PSN, 0,
            IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
}

inline void post_send(ibv_qp* qp, ibv_send_wr request) {
    ibv_send_wr* bad_wr = nullptr;
    must(ibv_post_send(qp, &request, &bad_wr), "post a send");
}

// Posts to the QP's SRQ if it has one.
inline void post_receive(ibv_qp* qp, ibv_recv_wr request) {
    ibv_recv_wr* bad_wr = nullptr;
    must(qp->srq ? ibv_post_srq_recv(qp->srq, &request, &bad_wr)
                 : ibv_post_recv(qp, &request, &bad_wr),
         "post a receive");
}

}  // namespace verbs
