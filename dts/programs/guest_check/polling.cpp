// What posting and polling do to the calling thread. Most cases are for strace to watch.
#include <sys/resource.h>

#include "rig.hpp"

namespace guest_check {
namespace {

// The test looks at the system calls between these two.
void traced(const std::function<void()>& body) {
    std::ignore = ::access("trace begins", F_OK);
    body();
    std::ignore = ::access("trace ends", F_OK);
}

struct Traffic {
    void round_trips(int count) const {
        for (int round = 0; round < count; ++round) {
            const uint32_t size = kSizes[round % kSizes.size()];
            expect_message(link.server.qp, target.sge());
            for (const ibv_wr_opcode opcode : {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
                post(link.client.qp, request(opcode, target.remote()), source.sge(size));
                spin_for_success(link.client.cq);
            }
            spin_for_success(link.server.cq);
        }
        REQUIRE(target.bytes == pattern(1));
    }

    Nic nic;
    Link link{nic.pd};
    Buffer source{nic.pd, 1};
    Buffer target{nic.pd, 2};
};

void spin_on_round_trips() {
    const Traffic traffic;
    traced([&] { traffic.round_trips(20); });
}

// Another context keeps the worker busy with bulk data meanwhile.
void work_between_polls(size_t cq_count) {
    const Nic streamer;
    const Link stream(streamer.pd);
    const Mr bulk = reg_mr(streamer.pd, map(2 * kBlock), 2 * kBlock);
    const ibv_send_wr write = request(IBV_WR_RDMA_WRITE, {number(bulk->addr) + kBlock, bulk->rkey});
    const ibv_sge from = sge_of(bulk.get(), bulk->addr, kBlock);
    for (int depth = 0; depth < 8; ++depth) post(stream.client.qp, write, from);
    Background streaming(
        [&] { REQUIRE(perform(stream.client.qp, write, from) == IBV_WC_SUCCESS); });

    const Traffic traffic;
    expect_message(traffic.link.server.qp, traffic.target.sge());
    std::vector<Cq> idle(cq_count - 1);
    for (Cq& cq : idle) cq = create_cq(traffic.nic.context, 16);
    traced([&] {
        for (int round = 0; round < 2000; ++round) {
            ibv_wc completion;
            REQUIRE(ibv_poll_cq(traffic.link.server.cq, 1, &completion) == 0);
            for (const Cq& cq : idle) REQUIRE(ibv_poll_cq(cq.get(), 1, &completion) == 0);
            for (const auto end = uroce::Clock::now() + 20us; uroce::Clock::now() < end;) continue;
        }
    });
    streaming.finish();
}

// The test gives it the worker's only CPU. The kernel ends it if it runs for 0.3 s without a sleep.
void spin_in_real_time() {
    const Traffic traffic;
    const rlimit microseconds{300'000, 300'000};
    check(::setrlimit(RLIMIT_RTTIME, &microseconds), "limit the real-time share");
    const sched_param priority{1};
    check(::sched_setscheduler(0, SCHED_FIFO, &priority), "become a real-time thread");
    traffic.round_trips(100);
}

}  // namespace

Table polling_cases() {
    return {
        {"round-trips", spin_on_round_trips},
        {"work-between-polls", [] { work_between_polls(1); }},
        {"work-between-sweeps", [] { work_between_polls(100); }},
        {"real-time", spin_in_real_time},
    };
}

}  // namespace guest_check
