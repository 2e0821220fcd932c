// Two connected QPs of one process, and short ways to use them.
#pragma once

#include <poll.h>

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "../cases.hpp"
#include "../verbs.hpp"

namespace features {

using namespace verbs;
using Bytes = std::vector<uint8_t>;

// Several packets, and more than rides in a ring.
inline constexpr uint32_t kSize = 8192;

cases::Table memory_cases();
cases::Table posting_cases();
cases::Table queue_cases();
cases::Table device_cases();

inline Bytes pattern(uint32_t seed, size_t size = kSize) {
    Bytes bytes(size);
    for (uint8_t& byte : bytes) byte = (seed = seed * 1664525 + 1013904223) >> 24;
    return bytes;
}

inline uint64_t number(const void* address) { return reinterpret_cast<uint64_t>(address); }

inline ibv_sge sge_of(const ibv_mr* region, const void* address, uint32_t length = kSize) {
    return {number(address), length, region->lkey};
}

struct Remote {
    uint64_t address = 0;
    uint32_t key = 0;
};

struct Buffer {
    Buffer(ibv_pd* pd, uint32_t seed, int access = kAllAccess | IBV_ACCESS_MW_BIND)
        : bytes(pattern(seed)), region(reg_mr(pd, bytes.data(), kSize, access)) {}

    ibv_sge sge(uint32_t length = kSize) const {
        return sge_of(region.get(), bytes.data(), length);
    }
    Remote remote() const { return {number(bytes.data()), region->rkey}; }

    Bytes bytes;
    Mr region;
};

// An atomic adds 1, or swaps 0 for 1.
inline ibv_send_wr request(ibv_wr_opcode opcode, Remote remote = {}) {
    ibv_send_wr wr{.opcode = opcode, .send_flags = IBV_SEND_SIGNALED};
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
        wr.wr.atomic = {remote.address, opcode == IBV_WR_ATOMIC_FETCH_AND_ADD, 1, remote.key};
    } else {
        wr.wr.rdma = {remote.address, remote.key};
    }
    return wr;
}

inline void post(ibv_qp* qp, ibv_send_wr wr, ibv_sge sge = {}) {
    wr.sg_list = &sge;
    wr.num_sge = sge.length > 0;
    post_send(qp, wr);
}

inline ibv_wc_status perform(ibv_qp* qp, const ibv_send_wr& wr, ibv_sge sge = {}) {
    post(qp, wr, sge);
    return wait_completion(qp->send_cq).status;
}

inline void expect_message(ibv_qp* qp, ibv_sge sge, uint64_t id = 0) {
    post_receive(qp, {.wr_id = id, .sg_list = &sge, .num_sge = 1});
}

inline ibv_wc next_success(ibv_cq* cq) {
    const ibv_wc completion = wait_completion(cq);
    if (completion.status != IBV_WC_SUCCESS)
        uroce::fail(EPROTO, "a completion says: {}", ibv_wc_status_str(completion.status));
    return completion;
}

inline void move_to(ibv_qp* qp, ibv_qp_state state, ibv_qp_attr attributes = {}, int mask = 0) {
    attributes.qp_state = state;
    must(ibv_modify_qp(qp, &attributes, IBV_QP_STATE | mask), "modify a QP");
}

inline ibv_qp_attr attributes_of(ibv_qp* qp) {
    ibv_qp_attr attributes{};
    ibv_qp_init_attr created{};
    must(ibv_query_qp(qp, &attributes, IBV_QP_STATE, &created), "query a QP");
    return attributes;
}

inline ibv_device_attr_ex attributes_of(ibv_context* context) {
    ibv_device_attr_ex attributes{};
    must(ibv_query_device_ex(context, nullptr, &attributes), "query the device");
    return attributes;
}

inline bool has_event(ibv_context* context, int timeout_ms = 0) {
    pollfd watched{context->async_fd, POLLIN};
    return ::poll(&watched, 1, timeout_ms) == 1;
}

inline ibv_async_event next_event(ibv_context* context, ibv_event_type type) {
    ibv_async_event event{};
    if (!has_event(context, 60'000)) uroce::fail(ETIMEDOUT, "no {}", ibv_event_type_str(type));
    must(ibv_get_async_event(context, &event), "get an event");
    ibv_ack_async_event(&event);
    if (event.event_type != type)
        uroce::fail(EPROTO, "got {} in place of {}", ibv_event_type_str(event.event_type),
                    ibv_event_type_str(type));
    return event;
}

struct Nic {
    Context owned_context = open_device();
    ibv_context* context = owned_context.get();
    Pd owned_pd = alloc_pd(context);
    ibv_pd* pd = owned_pd.get();
};

struct End {
    End(ibv_pd* pd, ibv_qp_type type, ibv_srq* srq)
        : owned_cq(create_cq(pd->context, 64)),
          owned_qp(create_qp(pd, cq, type, {32, 32, 1, 1, 0}, srq)) {}

    Cq owned_cq;
    ibv_cq* cq = owned_cq.get();
    Qp owned_qp;
    ibv_qp* qp = owned_qp.get();
};

// The client makes the requests. Only the server uses `srq`.
struct Link {
    explicit Link(ibv_pd* pd, ibv_qp_type type = IBV_QPT_RC, ibv_srq* srq = nullptr,
                  const Path& path = {})
        : client(pd, type, nullptr), server(pd, type, srq) {
        connect_pair(client.qp, server.qp, path);
        if (type == IBV_QPT_UD) ah = create_ah(pd, query_gid(pd->context, 0));
    }

    ibv_send_wr message() const {
        ibv_send_wr wr = request(IBV_WR_SEND);
        if (ah) wr.wr.ud = {ah.get(), server.qp->qp_num, kQkey};
        return wr;
    }
    // Returns the receiver's completion.
    ibv_wc send(ibv_sge from = {}) const {
        post(client.qp, message(), from);
        next_success(client.cq);
        return next_success(server.cq);
    }

    End client;
    End server;
    Ah ah;
};

// Over a connection of its own, since a refusal ends that.
inline ibv_wc_status try_write(ibv_pd* pd, const Buffer& from, Remote to, uint32_t length = kSize) {
    return perform(Link(pd).client.qp, request(IBV_WR_RDMA_WRITE, to), from.sge(length));
}

using Xrcd = std::unique_ptr<ibv_xrcd, Destroy<ibv_close_xrcd>>;

inline Xrcd open_xrcd(ibv_context* context, int file, int flags) {
    ibv_xrcd_init_attr attributes{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, file, flags};
    return Xrcd(must(ibv_open_xrcd(context, &attributes), "open an XRC domain"));
}

struct XrcSrq {
    XrcSrq(ibv_pd* pd, ibv_xrcd* xrcd) : cq(create_cq(pd->context, 16)) {
        ibv_srq_init_attr_ex attributes{.attr = {16, 1},
                                        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
                                                     IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
                                        .srq_type = IBV_SRQT_XRC,
                                        .pd = pd,
                                        .xrcd = xrcd,
                                        .cq = cq.get()};
        srq.reset(must(ibv_create_srq_ex(pd->context, &attributes), "create an XRC SRQ"));
        must(ibv_get_srq_num(srq.get(), &srq_number), "get an SRQ's number");
    }

    void expect_message(ibv_sge sge) const {
        ibv_recv_wr wr{.sg_list = &sge, .num_sge = 1};
        ibv_recv_wr* refused = nullptr;
        must(ibv_post_srq_recv(srq.get(), &wr, &refused), "post a receive");
    }
    ibv_send_wr addressed(ibv_send_wr wr) const {
        wr.qp_type.xrc.remote_srqn = srq_number;
        return wr;
    }

    Cq cq;
    Srq srq;
    uint32_t srq_number = 0;
};

struct XrcLink {
    XrcLink(ibv_pd* pd, ibv_xrcd* xrcd) : client(pd, IBV_QPT_XRC_SEND, nullptr) {
        ibv_qp_init_attr_ex attributes{
            .qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrcd};
        server.reset(must(ibv_create_qp_ex(xrcd->context, &attributes), "create an XRC QP"));
        connect_pair(client.qp, server.get());
    }

    End client;
    Qp server;
};

}  // namespace features
