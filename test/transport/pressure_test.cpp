// What must hold when buffers, turns or memory run short.
#include <deque>
#include <random>

#include "transport/pair.hpp"
#include "transport/program.hpp"

namespace uroce::test {

TEST_CASE_METHOD(Pair, "A message that has completed is acknowledged, even if its QP then stops") {
    connect(a, b);
    b.post_receive(1, {theirs.sge(0, 8)});
    right.buffers = 0;
    a.post(transfer(IBV_WR_SEND, 8));
    network.run_for(100us);
    REQUIRE(b.receive_cq.statuses() == Statuses{IBV_WC_SUCCESS});
    REQUIRE(!a.send_cq.poll());

    SECTION("destroyed") {
        right.tables.qps.erase(b.qp.number);
        right.engine.remove(b.qp);
        right.buffers = 1;
        CHECK(run({}) == Statuses{IBV_WC_SUCCESS});
        right.tables.qps.insert(b.qp);
    }
    SECTION("reset, or in the error state") {
        b.move_to(GENERATE(IBV_QPS_RESET, IBV_QPS_ERR));
        right.buffers = 1;
        CHECK(run({}) == Statuses{IBV_WC_SUCCESS});
    }
}

TEST_CASE_METHOD(Pair, "A word that its program can see is answered, even if its QP then stops") {
    connect(a, b);
    b.post_receive(1, {theirs.sge(0, 8)});
    b.post_receive(2, {theirs.sge(0, 8)});
    Work flush = transfer(abi::kWrFlush, 8);
    flush.immediate = abi::Feth{abi::kFlushGlobal, abi::kFlushRange}.encode();
    Work store = transfer(IBV_WR_ATOMIC_WRITE, 8, 8);
    Work add = transfer(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, 8);
    store.swap_or_add = add.swap_or_add = 5;
    std::vector requests{transfer(IBV_WR_SEND, 8), flush, store, add};
    if (GENERATE(false, true)) requests.push_back(transfer(IBV_WR_SEND, 8));

    // Behind other QPs, this one gets no turn to send.
    const size_t budget = std::exchange(right.budget, 0);
    for (const Work& work : requests) a.post(work);
    network.run_for(100us);
    REQUIRE(wire::load_raw<uint64_t>(&theirs.bytes[8]) == 10);
    REQUIRE(!a.send_cq.poll());

    b.move_to(GENERATE(IBV_QPS_RESET, IBV_QPS_ERR));
    right.budget = budget;
    CHECK(run({}) == Statuses(requests.size(), IBV_WC_SUCCESS));
    CHECK(wire::load_raw<uint64_t>(&ours.bytes[8]) == 5);
    CHECK(left.count(Counter::retransmitted_pkts) == 0);
}

TEST_CASE_METHOD(Pair, "Waiting for a turn is no timeout, whichever frame the last one ended on") {
    connect(a, b, {.mtu = IBV_MTU_256, .timeout = 12, .retry_count = 0});
    left.budget = GENERATE(1, 5, 16, 21);
    a.post(transfer(IBV_WR_RDMA_WRITE, kSize));
    // Each turn is followed by a wait of several timeouts, as behind many other QPs.
    for (int turn = 0; turn < 64; ++turn) {
        network.step(network.now + 1us);
        const size_t budget = std::exchange(left.budget, 0);
        network.run_for(100us);
        network.now += 100ms;
        network.run_for(10us);
        left.budget = budget;
    }
    CHECK(run({}) == Statuses{IBV_WC_SUCCESS});
    CHECK(left.count(Counter::local_ack_timeout_err) == 0);
}

TEST_CASE("A CQ hides the entries of ended QPs, and has room for its whole depth beside them") {
    constexpr uint32_t kSlots = 16;
    const uint32_t depth = GENERATE(7U, 15U, 16U);
    Network network;
    Node& node = network.add_node();
    Host host;
    std::deque<Program> programs;
    while (programs.size() < 5) programs.emplace_back(host, node, QpOptions{});

    abi::CqHeader header{};
    const OwnedRing memory(kSlots, sizeof(abi::Cqe));
    transport::CompletionQueue queue(
        header, {memory}, {depth, depth}, {}, [](ibv_event_type) {},
        [](Blame, const std::string&) {});
    transport::CompletionWriter batch(0);
    verbs::CompletionRing<Program> ring;
    ring.adopt(memory, depth);

    std::deque<std::pair<Program*, uint64_t>> model;
    std::minstd_rand random(depth);
    for (uint64_t id = 0; id < 20'000; ++id) {
        Program& program = programs[random() % programs.size()];
        const unsigned action = random() % 8;
        if (action == 0) {
            ring.discard(program,
                         std::erase_if(model, [&](auto& each) { return each.first == &program; }));
        } else if (action == 1) {
            if ((ring.peek() == nullptr) != model.empty()) FAIL("an entry is missing or extra");
            if (model.empty()) continue;
            ring.pop(host, [&](const abi::Cqe&, uint64_t wr_id) {
                if (wr_id != model.front().second) FAIL("an entry is out of order");
            });
            model.pop_front();
        } else if (model.size() < depth) {
            if (!batch.add(queue, {id, reinterpret_cast<uint64_t>(&program)}, false))
                FAIL("the CQ overran");
            batch.publish();
            model.emplace_back(&program, id);
        }
    }
    for (; model.size() < depth; model.emplace_back()) REQUIRE(batch.add(queue, {}, false));
    CHECK(!batch.add(queue, {}, false));
}

TEST_CASE_METHOD(Pair, "Discarding one QP's entries touches none of the others") {
    constexpr uint32_t kDepth = 1023;
    Host host;
    const Program ended(host, left, {});
    const OwnedRing memory(2048, sizeof(abi::Cqe));
    verbs::CompletionRing<Program> ring;
    ring.adopt(memory, kDepth);
    for (uint32_t index = 0; index < kDepth; ++index)
        wire::store_raw(memory.slot(index),
                        abi::Cqe{index, index == 1000 ? reinterpret_cast<uint64_t>(&ended) : 0});
    memory.header().produced = kDepth;

    const Frame before(memory.slot(0), memory.slot(kDepth));
    ring.discard(ended, 1);
    CHECK(std::equal(before.begin(), before.end(), memory.slot(0)));
    CHECK(memory.header().consumed == 1);
}

}  // namespace uroce::test
