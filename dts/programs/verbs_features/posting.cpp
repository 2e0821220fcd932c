// When a post reads its buffer, and what may happen beside posts and polls.
#include <atomic>
#include <thread>

#include "fixture.hpp"

namespace features {
namespace {

// Connected to itself, with the ibv_wr_* functions and an extended CQ.
struct Loop : Nic {
    Loop() {
        ibv_cq_init_attr_ex cq_wanted{
            .cqe = 64,
            .wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK};
        cq_ex = must(ibv_create_cq_ex(context, &cq_wanted), "create a CQ");
        cq.reset(ibv_cq_ex_to_cq(cq_ex));
        ibv_qp_init_attr_ex wanted{
            .send_cq = cq.get(),
            .recv_cq = cq.get(),
            .cap = {16, 16, 1, 1},
            .qp_type = IBV_QPT_RC,
            .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            .pd = pd,
            .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_SEND};
        qp.reset(must(ibv_create_qp_ex(context, &wanted), "create a QP"));
        qp_ex = ibv_qp_to_qp_ex(qp.get());
        qp_ex->wr_flags = IBV_SEND_SIGNALED;
        reconnect();
    }
    void reconnect() const { connect(qp.get(), {gid, qp->qp_num}, {.reads_and_atomics = 1}); }
    void build_write(const Buffer& from, const Buffer& to) const {
        ibv_wr_rdma_write(qp_ex, to.remote().key, to.remote().address);
        ibv_wr_set_sge(qp_ex, from.region->lkey, from.remote().address, 8);
    }
    void start_poll() const {
        for (ibv_poll_cq_attr none{}; ibv_start_poll(cq_ex, &none) != 0;) sched_yield();
    }

    ibv_gid gid = query_gid(context, 0);
    ibv_cq_ex* cq_ex = nullptr;
    Cq cq;
    ibv_qp_ex* qp_ex = nullptr;
    Qp qp;
};

bool start_alike(const Buffer& a, const Buffer& b) {
    return std::equal(a.bytes.begin(), a.bytes.begin() + 8, b.bytes.begin());
}

// A WRITE that has no fence of its own sends what a READ brings, if something between them waits
// for that READ: a fence, or a second READ where only one may be outstanding.
void held_back() {
    const Loop loop;
    const Buffer scratch(loop.pd, 0);
    ibv_send_wr fenced = request(IBV_WR_RDMA_WRITE, scratch.remote());
    fenced.send_flags |= IBV_SEND_FENCE;
    for (const ibv_send_wr& between : {fenced, request(IBV_WR_RDMA_READ, scratch.remote())}) {
        const Buffer source(loop.pd, 1);
        const Buffer middle(loop.pd, 2);
        const Buffer target(loop.pd, 3);
        // With no receive for it, this SEND keeps the rest waiting until all are posted.
        post(loop.qp.get(), request(IBV_WR_SEND));
        post(loop.qp.get(), request(IBV_WR_RDMA_READ, source.remote()), middle.sge());
        post(loop.qp.get(), between, scratch.sge(8));
        post(loop.qp.get(), request(IBV_WR_RDMA_WRITE, target.remote()), middle.sge(8));
        expect_message(loop.qp.get(), scratch.sge());
        for (int i = 0; i < 5; ++i) next_success(loop.cq.get());
        REQUIRE(start_alike(target, source));
    }
}

void filled_before_complete() {
    const Loop loop;
    Buffer source(loop.pd, 1);
    const Buffer target(loop.pd, 2);
    ibv_wr_start(loop.qp_ex);
    loop.build_write(source, target);
    std::ranges::fill(source.bytes, 7);
    must(ibv_wr_complete(loop.qp_ex), "post a batch");
    next_success(loop.cq.get());
    REQUIRE(start_alike(target, source));
}

// In a program with two threads, where locks count.
void verbs_inside_a_batch() {
    std::thread([] {}).join();
    const Loop loop;
    Buffer source(loop.pd, 1);
    const Buffer target(loop.pd, 2);
    const auto other_verbs = [&] {
        create_qp(loop.pd, loop.cq.get());
        const Buffer passing(loop.pd, 3);
        REQUIRE(ibv_resize_cq(loop.cq.get(), 100) == 0 && ibv_req_notify_cq(loop.cq.get(), 0) == 0);
        ibv_wc completion{};
        REQUIRE(ibv_poll_cq(loop.cq.get(), 1, &completion) == 0);
        move_to(loop.qp.get(), IBV_QPS_RESET);
        loop.reconnect();
        REQUIRE(attributes_of(loop.qp.get()).qp_state == IBV_QPS_RTS);
    };

    loop.qp_ex->wr_id = 5;
    ibv_wr_start(loop.qp_ex);
    loop.build_write(source, target);
    other_verbs();
    std::thread(other_verbs).join();
    must(ibv_wr_complete(loop.qp_ex), "post a batch");

    loop.start_poll();
    other_verbs();
    std::thread(other_verbs).join();
    REQUIRE(loop.cq_ex->wr_id == 5 && loop.cq_ex->status == IBV_WC_SUCCESS &&
            ibv_wc_read_opcode(loop.cq_ex) == IBV_WC_RDMA_WRITE);
    ibv_end_poll(loop.cq_ex);
    REQUIRE(start_alike(target, source));
}

// One thread posts and polls, while another resets the QP and resizes the CQ under it.
void reset_beside_posts() {
    const Loop loop;
    const Buffer source(loop.pd, 1);
    const Buffer target(loop.pd, 2);
    std::atomic<bool> done = false;
    std::thread poster([&] {
        ibv_sge sge = source.sge(8);
        ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, target.remote());
        wr.sg_list = &sge;
        wr.num_sge = 1;
        for (uint64_t newest = 0; !done; sched_yield()) {
            ibv_send_wr* refused = nullptr;
            ++wr.wr_id;
            ibv_post_send(loop.qp.get(), &wr, &refused);
            for (ibv_wc completion{}; ibv_poll_cq(loop.cq.get(), 1, &completion) == 1;)
                REQUIRE(std::exchange(newest, completion.wr_id) < completion.wr_id);
        }
    });
    for (int round = 0; round < 100; ++round) {
        move_to(loop.qp.get(), IBV_QPS_RESET);
        loop.reconnect();
        REQUIRE(ibv_resize_cq(loop.cq.get(), round % 2 ? 64 : 1000) == 0);
        REQUIRE(attributes_of(loop.qp.get()).qp_state == IBV_QPS_RTS);
    }
    done = true;
    poster.join();

    // Every slot is free again.
    move_to(loop.qp.get(), IBV_QPS_RESET);
    loop.reconnect();
    for (int i = 0; i < 16; ++i) post(loop.qp.get(), request(IBV_WR_RDMA_WRITE));
    for (int i = 0; i < 16; ++i) next_success(loop.cq.get());
}

// Receives keep their order while another thread resizes and queries their SRQ.
void srq_beside_posts() {
    const Nic nic;
    const Buffer inbox(nic.pd, 1);
    const Srq srq = create_srq(nic.pd, 8);
    const Link link(nic.pd, IBV_QPT_RC, srq.get());
    std::jthread resizer([&](const std::stop_token& stop) {
        for (uint32_t round = 0; !stop.stop_requested(); ++round) {
            ibv_srq_attr attributes{.max_wr = round % 2 ? 8U : 100U};
            must(ibv_modify_srq(srq.get(), &attributes, IBV_SRQ_MAX_WR), "resize an SRQ");
            must(ibv_query_srq(srq.get(), &attributes), "query an SRQ");
        }
    });
    for (uint64_t id = 0; id < 200; ++id) {
        expect_message(link.server.qp, inbox.sge(), id);
        if (id >= 4) REQUIRE(link.send().wr_id == id - 4);
    }
}

// The CQ stays full while QPs come and go, for several times its size.
void destroy_among_flushes() {
    constexpr uint32_t kEach = 8;
    const Nic nic;
    const Cq cq = create_cq(nic.context, 1000);
    std::vector<Qp> qps(1000 / kEach);
    const auto renew = [&](size_t index) {
        qps[index].reset();
        qps[index] = create_qp(nic.pd, cq.get(), IBV_QPT_RC, {kEach, kEach, 1, 1});
        ibv_qp* qp = qps[index].get();
        move_to(qp, IBV_QPS_INIT, {.port_num = kPort},
                IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
        for (uint32_t i = 0; i < kEach; ++i) post_receive(qp, {.wr_id = index});
        move_to(qp, IBV_QPS_ERR);
    };
    for (size_t index = 0; index < qps.size(); ++index) renew(index);
    for (size_t round = 0; round < 400; ++round) renew(1 + round * 37 % (qps.size() - 1));

    for (uint32_t i = 0; i < qps.size() * kEach; ++i) {
        const ibv_wc completion = wait_completion(cq.get());
        REQUIRE(completion.qp_num == qps.at(completion.wr_id)->qp_num);
    }
    ibv_wc extra{};
    REQUIRE(ibv_poll_cq(cq.get(), 1, &extra) == 0 && !has_event(nic.context));
}

void steady_wall_clock() {
    const Loop loop;
    uint64_t last = 0;
    for (int i = 0; i < 16; ++i) post(loop.qp.get(), request(IBV_WR_RDMA_WRITE));
    for (int i = 0; i < 16; ++i) {
        loop.start_poll();
        const uint64_t time = ibv_wc_read_completion_wallclock_ns(loop.cq_ex);
        REQUIRE(time >= last && time == ibv_wc_read_completion_wallclock_ns(loop.cq_ex));
        last = time;
        ibv_end_poll(loop.cq_ex);
    }
}

// Under valgrind, which reports a comparison of bytes that it takes for uninitialised.
void received_bytes() {
    const Loop loop;
    const Buffer source(loop.pd, 1);
    const auto inbox = std::make_unique_for_overwrite<uint8_t[]>(kSize);
    const Mr region = reg_mr(loop.pd, inbox.get(), kSize);
    const auto never_written = std::make_unique_for_overwrite<uint8_t[]>(kSize);
    for (const ibv_wr_opcode opcode : {IBV_WR_SEND, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_CMP_AND_SWP}) {
        const uint32_t size = opcode == IBV_WR_ATOMIC_CMP_AND_SWP ? 8 : kSize;
        const ibv_sge into = sge_of(region.get(), inbox.get(), size);
        std::copy_n(never_written.get(), kSize, inbox.get());
        if (opcode == IBV_WR_SEND) expect_message(loop.qp.get(), into);
        post(loop.qp.get(), request(opcode, source.remote()),
             opcode == IBV_WR_SEND ? source.sge() : into);
        for (int i = opcode == IBV_WR_SEND ? 2 : 1; i > 0; --i) next_success(loop.cq.get());
        REQUIRE(std::equal(inbox.get(), inbox.get() + size, source.bytes.begin()));
    }
}

}  // namespace

cases::Table posting_cases() {
    return {{"held-back", held_back},
            {"filled-before-complete", filled_before_complete},
            {"verbs-inside-a-batch", verbs_inside_a_batch},
            {"reset-beside-posts", reset_beside_posts},
            {"srq-beside-posts", srq_beside_posts},
            {"destroy-among-flushes", destroy_among_flushes},
            {"steady-wall-clock", steady_wall_clock},
            {"received-bytes", received_bytes}};
}

}  // namespace features
