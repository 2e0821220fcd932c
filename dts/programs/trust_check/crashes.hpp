// Clients that are killed, and one whose daemon is.
#pragma once

#include <rdma/rdma_cma.h>

#include <future>
#include <random>

#include "rig.hpp"

namespace trust_check {

// Makes, uses and ends most kinds of object, and reports each step.
inline void live_once(const std::function<void()>& step) {
    step();
    const Pair pair;
    const auto& [us, peer, stamp] = pair;
    step();
    const Srq srq = create_srq(us.pd.get(), 16);
    const Qp datagrams = create_qp(us.pd.get(), us.cq.get(), IBV_QPT_UD, {4, 0, 1}, srq.get());
    const Ah ah = create_ah(us.pd.get(), us.endpoint().gid);
    const ibv_gid group{{0xff, 0x0e, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}};
    must(ibv_attach_mcast(datagrams.get(), &group, 0), "join a group");
    ibv_mw* window = must(ibv_alloc_mw(us.pd.get(), IBV_MW_TYPE_2), "allocate a window");
    step();
    rdma_event_channel* events = must(rdma_create_event_channel(), "make a CM channel");
    rdma_cm_id* listener = nullptr;
    sockaddr_in anywhere{.sin_family = AF_INET};
    must(rdma_create_id(events, &listener, nullptr, RDMA_PS_TCP), "make a CM id");
    must(rdma_bind_addr(listener, reinterpret_cast<sockaddr*>(&anywhere)), "bind");
    must(rdma_listen(listener, 1), "listen");
    must(ibv_req_notify_cq(peer.cq.get(), 0), "arm a CQ");
    for (const ibv_wr_opcode opcode : {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
        for (int i = 0; i < 16; ++i) {
            receive_into(peer.qp, peer.first(End::kSize));
            post(us.qp, opcode, us.first(End::kSize), peer.first(0));
        }
        step();
        for (int i = 0; i < 16; ++i) expect(us.cq, IBV_WC_SUCCESS, "an operation");
    }
    step();
    rdma_destroy_id(listener);
    rdma_destroy_event_channel(events);
    must(ibv_dealloc_mw(window), "free a window");
    must(ibv_detach_mcast(datagrams.get(), &group, 0), "leave a group");
    step();
}

// Counting steps spreads the moments over a whole life, however slow the machine is.
inline void kills(size_t count) {
    constexpr unsigned kSteps = 8;
    std::mt19937 random(count);
    while (count-- > 0) {
        Line line;
        const pid_t child = spawn([&] {
            for (;;) live_once([&] { say(line.child); });
        });
        line.child = Fd();
        for (unsigned steps = 1 + random() % kSteps; steps > 0; --steps) hear(line.parent);
        ::usleep(random() % (16 << random() % 8));
        ::kill(child, SIGKILL);
        require(wait_status(child) == SIGKILL, "a client lives until it is killed");
    }
}

inline void outlive_the_daemon() {
    constexpr int kOutstanding = 5;
    Pair pair;
    const auto& [us, peer, stamp] = pair;
    pair.require_working();
    // The SENDs find no receive, so they are retried for ever.
    for (int i = 0; i < kOutstanding; ++i) {
        post(us.qp, IBV_WR_SEND, us.first(kPage));
        receive_into(us.qp, us.first(kPage));
    }
    must(ibv_req_notify_cq(peer.cq.get(), 0), "arm a CQ");
    auto fatal =
        std::async(std::launch::async, await_event, peer.context.get(), IBV_EVENT_DEVICE_FATAL);
    auto woken = std::async(std::launch::async, [&] {
        ibv_cq* cq = nullptr;
        void* context = nullptr;
        must(ibv_get_cq_event(pair.peer.channel.get(), &cq, &context), "get a CQ event");
        ibv_ack_cq_events(cq, 1);
    });
    hold();

    for (int i = 0; i < 2 * kOutstanding; ++i) expect(us.cq, IBV_WC_WR_FLUSH_ERR, "a request");
    ibv_wc extra{};
    require(ibv_poll_cq(us.cq.get(), 1, &extra) == 0, "each request completes once");
    await_event(us.context.get(), IBV_EVENT_DEVICE_FATAL);
    fatal.get();
    woken.get();
    ibv_send_wr request{};
    ibv_send_wr* refused = nullptr;
    ibv_port_attr port{};
    require(ibv_post_send(us.qp.get(), &request, &refused) == EIO, "a post fails");
    require(ibv_query_port(us.context.get(), kPort, &port) == EIO, "a query fails");
    require(!ibv_alloc_pd(us.context.get()) && errno == EIO, "a new object fails");
    must(ibv_destroy_qp(pair.us.qp.release()), "destroy a QP");
    must(ibv_dereg_mr(pair.us.region.release()), "deregister memory");
    must(ibv_destroy_cq(pair.us.cq.release()), "destroy a CQ");
}

}  // namespace trust_check
