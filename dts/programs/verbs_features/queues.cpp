// XRC, SRQs, CQs, draining, and parent and thread domains.
#include <fcntl.h>
#include <sys/mman.h>

#include "base/fd.hpp"
#include "fixture.hpp"

namespace features {
namespace {

// One connection serves SRQs in two contexts, and outlives the handle that created its far end.
void xrc() {
    const Nic first;
    const Nic second;
    const uroce::Fd file(::memfd_create("xrcd", 0));
    const Xrcd created = open_xrcd(first.context, file.get(), O_CREAT | O_EXCL);
    const Xrcd opened = open_xrcd(second.context, file.get(), 0);
    const Buffer source(first.pd, 1);
    XrcLink link(first.pd, created.get());
    ibv_qp_open_attr wanted{IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
                            link.server->qp_num, opened.get(), nullptr, IBV_QPT_XRC_RECV};
    const Qp shared(must(ibv_open_qp(second.context, &wanted), "open a QP"));
    link.server.reset();

    for (const auto& [pd, xrcd] : {std::pair(first.pd, created.get()), {second.pd, opened.get()}}) {
        const XrcSrq queue(pd, xrcd);
        const Buffer inbox(pd, 2);
        queue.expect_message(inbox.sge());
        post(link.client.qp, queue.addressed(request(IBV_WR_SEND)), source.sge());
        next_success(link.client.cq);
        REQUIRE(next_success(queue.cq.get()).qp_num == shared->qp_num);
        REQUIRE(inbox.bytes == source.bytes);
    }
    next_event(second.context, IBV_EVENT_COMM_EST);

    const Xrcd unrelated = open_xrcd(first.context, -1, O_CREAT);
    const XrcSrq outsider(first.pd, unrelated.get());
    outsider.expect_message(source.sge());
    REQUIRE(perform(link.client.qp, outsider.addressed(request(IBV_WR_SEND))) ==
            IBV_WC_REM_INV_REQ_ERR);
    REQUIRE(next_event(second.context, IBV_EVENT_QP_REQ_ERR).element.qp == shared.get());
}

struct SharedQueue : Nic {
    void post_receives(uint64_t from, uint64_t to) const {
        for (uint64_t id = from; id < to; ++id) expect_message(link.server.qp, inbox.sge(), id);
    }
    int modify(int mask, ibv_srq_attr attributes) const {
        return ibv_modify_srq(srq.get(), &attributes, mask);
    }
    ibv_srq_attr query() const {
        ibv_srq_attr attributes{};
        must(ibv_query_srq(srq.get(), &attributes), "query an SRQ");
        return attributes;
    }

    Buffer inbox{pd, 1};
    Srq srq = create_srq(pd, 8);
    Link link{pd, IBV_QPT_RC, srq.get()};
};

void srq_limit() {
    const SharedQueue queue;
    queue.post_receives(0, 8);
    REQUIRE(queue.modify(IBV_SRQ_LIMIT, {.srq_limit = queue.query().max_wr + 1}) == EINVAL);
    REQUIRE(queue.modify(IBV_SRQ_LIMIT, {.srq_limit = 5}) == 0);
    for (int i = 0; i < 3; ++i) queue.link.send();
    REQUIRE(queue.query().srq_limit == 5 && !has_event(queue.context));
    queue.link.send();
    REQUIRE(next_event(queue.context, IBV_EVENT_SRQ_LIMIT_REACHED).element.srq == queue.srq.get());
    queue.link.send();
    REQUIRE(queue.query().srq_limit == 0 && !has_event(queue.context));
}

void srq_resize() {
    const SharedQueue queue;
    uint64_t next = 0;
    const auto receive_up_to = [&](uint64_t end) {
        while (next < end) REQUIRE(queue.link.send().wr_id == next++);
    };
    queue.post_receives(0, 8);
    receive_up_to(5);
    queue.post_receives(8, 13);  // around the end of the ring
    REQUIRE(queue.modify(IBV_SRQ_MAX_WR, {.max_wr = 4}) == EINVAL);
    REQUIRE(queue.modify(IBV_SRQ_MAX_WR, {.max_wr = 100}) == 0 && queue.query().max_wr >= 100);
    queue.post_receives(13, 105);
    receive_up_to(102);
    REQUIRE(queue.modify(IBV_SRQ_MAX_WR, {.max_wr = 4}) == 0 && queue.query().max_wr < 100);
    queue.post_receives(105, 106);
    receive_up_to(106);
}

// Once each time that the QP enters the error state, which leaves the SRQ to the others.
void last_wqe() {
    const SharedQueue queue;
    ibv_qp* qp = queue.link.server.qp;
    queue.post_receives(0, 2);
    for (int round = 0; round < 2; ++round) {
        move_to(qp, IBV_QPS_ERR);
        REQUIRE(next_event(queue.context, IBV_EVENT_QP_LAST_WQE_REACHED).element.qp == qp);
        move_to(qp, IBV_QPS_ERR);
        REQUIRE(perform(qp, request(IBV_WR_SEND)) == IBV_WC_WR_FLUSH_ERR);
        REQUIRE(attributes_of(qp).qp_state == IBV_QPS_ERR && !has_event(queue.context));
        move_to(qp, IBV_QPS_RESET);
        connect(qp, {query_gid(queue.context, 0), queue.link.client.qp->qp_num});
    }

    const Link other(queue.pd, IBV_QPT_RC, queue.srq.get());
    REQUIRE(other.send().wr_id == 0);
    REQUIRE(perform(other.client.qp, request(IBV_WR_RDMA_WRITE), queue.inbox.sge()) ==
            IBV_WC_REM_ACCESS_ERR);
    next_event(queue.context, IBV_EVENT_QP_ACCESS_ERR);
    REQUIRE(next_event(queue.context, IBV_EVENT_QP_LAST_WQE_REACHED).element.qp == other.server.qp);
    REQUIRE(attributes_of(other.server.qp).qp_state == IBV_QPS_ERR && !has_event(queue.context));
}

void cq_resize() {
    constexpr uint32_t kCount = 20;
    const Nic nic;
    const Buffer source(nic.pd, 1);
    const Buffer inbox(nic.pd, 2);
    const Link link(nic.pd);
    for (const int entries : {1000, int{kCount}, 5000}) {
        for (uint32_t id = 0; id < kCount; ++id) {
            expect_message(link.server.qp, sge_of(inbox.region.get(), &inbox.bytes[id], 1), id);
            post(link.client.qp, link.message(),
                 sge_of(source.region.get(), &source.bytes[entries + id], 1));
            next_success(link.client.cq);
        }
        attributes_of(link.server.qp);  // after which its completions are all in the CQ
        REQUIRE(ibv_resize_cq(link.server.cq, kCount / 2) == EINVAL);
        REQUIRE(ibv_resize_cq(link.server.cq, entries) == 0 && link.server.cq->cqe >= entries);
        for (uint32_t id = 0; id < kCount; ++id) {
            REQUIRE(next_success(link.server.cq).wr_id == id);
            REQUIRE(inbox.bytes[id] == source.bytes[entries + id]);
        }
    }
}

// For what is waiting already, but only if the arming asks for that kind.
void arm_with_unpolled() {
    const Nic nic;
    const Channel channel = create_channel(nic.context);
    const Cq cq = create_cq(nic.context, 8, channel.get());
    const Qp qp = create_qp(nic.pd, cq.get());
    const End sender(nic.pd, IBV_QPT_RC, nullptr);
    connect_pair(sender.qp, qp.get());
    const auto receive = [&](unsigned flags) {
        post_receive(qp.get(), {});
        ibv_send_wr wr = request(IBV_WR_SEND);
        wr.send_flags |= flags;
        REQUIRE(perform(sender.qp, wr) == IBV_WC_SUCCESS);
    };
    const auto arming_notifies = [&](int solicited_only, int timeout_ms) {
        must(ibv_req_notify_cq(cq.get(), solicited_only), "arm a CQ");
        pollfd watched{channel->fd, POLLIN};
        if (::poll(&watched, 1, timeout_ms) == 0) return false;
        ibv_cq* notified = nullptr;
        void* context = nullptr;
        must(ibv_get_cq_event(channel.get(), &notified, &context), "get a CQ event");
        ibv_ack_cq_events(notified, 1);
        return true;
    };
    receive(IBV_SEND_SOLICITED);
    receive(0);
    REQUIRE(arming_notifies(1, 60'000));
    next_success(cq.get());
    REQUIRE(!arming_notifies(1, 50) && arming_notifies(0, 60'000));
    // It has had its event.
    REQUIRE(!arming_notifies(0, 50));
    next_success(cq.get());
}

uint64_t wall_clock() { return std::chrono::system_clock::now().time_since_epoch().count(); }

void timestamps() {
    const Nic nic;
    ibv_cq_init_attr_ex wanted{.cqe = 4,
                               .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP |
                                           IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK};
    ibv_cq_ex* cq = must(ibv_create_cq_ex(nic.context, &wanted), "create a CQ");
    const Cq owner(ibv_cq_ex_to_cq(cq));
    const Qp qp = create_qp(nic.pd, owner.get());
    connect(qp.get(), {query_gid(nic.context, 0), qp->qp_num});
    const auto ticks = [&]() -> uint64_t {
        ibv_values_ex values{IBV_VALUES_MASK_RAW_CLOCK};
        must(ibv_query_rt_values_ex(nic.context, &values), "read the device's clock");
        return values.raw_clock.tv_nsec;
    };
    REQUIRE(attributes_of(nic.context).hca_core_clock == 1'000'000);  // a tick is a nanosecond

    const uint64_t wall_before = wall_clock();
    const uint64_t before = ticks();
    attributes_of(qp.get());  // a worker reads the clock once a turn, and this starts a new one
    post(qp.get(), request(IBV_WR_RDMA_WRITE));
    for (ibv_poll_cq_attr none{}; ibv_start_poll(cq, &none) != 0;) {
    }
    const uint64_t stamp = ibv_wc_read_completion_ts(cq);
    const uint64_t wall_stamp = ibv_wc_read_completion_wallclock_ns(cq);
    ibv_end_poll(cq);
    REQUIRE(before < stamp && stamp <= ticks());
    REQUIRE(wall_before < wall_stamp && wall_stamp <= wall_clock());
}

// The first SEND finds no receive, and so holds the drain up. The second waits for RTS.
void drain() {
    const Nic nic;
    const Buffer inbox(nic.pd, 1);
    const Link link(nic.pd);
    ibv_qp* qp = link.client.qp;
    post(qp, link.message());
    while (attributes_of(qp).sq_psn == 0) sched_yield();
    move_to(qp, IBV_QPS_SQD, {.en_sqd_async_notify = 1}, IBV_QP_EN_SQD_ASYNC_NOTIFY);
    post(qp, link.message());
    REQUIRE(attributes_of(qp).sq_draining && !has_event(nic.context));

    for (int i = 0; i < 2; ++i) expect_message(link.server.qp, inbox.sge());
    REQUIRE(next_event(nic.context, IBV_EVENT_SQ_DRAINED).element.qp == qp);
    next_success(link.client.cq);
    move_to(qp, IBV_QPS_SQD, {.timeout = 18}, IBV_QP_TIMEOUT);
    const ibv_qp_attr drained = attributes_of(qp);
    REQUIRE(!drained.sq_draining && drained.sq_psn == 1 && drained.timeout == 18);
    move_to(qp, IBV_QPS_RTS);
    next_success(link.client.cq);
}

// What a parent domain owns works with what its PD owns.
void domains() {
    const Nic nic;
    ibv_td_init_attr none{};
    ibv_td* thread_domain = must(ibv_alloc_td(nic.context, &none), "allocate a thread domain");
    ibv_parent_domain_init_attr wanted{nic.pd, thread_domain};
    ibv_pd* parent = must(ibv_alloc_parent_domain(nic.context, &wanted), "allocate a domain");
    {
        const Buffer source(nic.pd, 1);
        const Buffer target(parent, 2);
        REQUIRE(try_write(parent, source, target.remote()) == IBV_WC_SUCCESS);
        REQUIRE(target.bytes == source.bytes);
        REQUIRE(ibv_dealloc_pd(parent) == EBUSY);
    }
    REQUIRE(ibv_dealloc_td(thread_domain) == EBUSY && ibv_dealloc_pd(nic.pd) == EBUSY);
    REQUIRE(ibv_dealloc_pd(parent) == 0 && ibv_dealloc_td(thread_domain) == 0);
}

}  // namespace

cases::Table queue_cases() {
    return {{"xrc", xrc},
            {"srq-limit", srq_limit},
            {"srq-resize", srq_resize},
            {"last-wqe", last_wqe},
            {"cq-resize", cq_resize},
            {"timestamps", timestamps},
            {"arm-with-unpolled", arm_with_unpolled},
            {"drain", drain},
            {"domains", domains}};
}

}  // namespace features
