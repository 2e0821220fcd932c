// States, events, the services other than RC, windows, and fairness between QPs.
#include <sys/mman.h>

#include "base/error.hpp"
#include "transport/pair.hpp"

namespace uroce::test {
namespace {

std::string refusal_of(Endpoint& endpoint, const transport::Modification& change) {
    try {
        endpoint.modify(change);
    } catch (const Error& error) {
        CHECK(error.code() == EINVAL);
        return error.what();
    }
    return "accepted";
}

}  // namespace

TEST_CASE_METHOD(Pair, "A wrong modification is refused with its cause, and changes nothing") {
    constexpr uint32_t kToRtr = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    CHECK(refusal_of(a, {{IBV_QPS_ERR}, IBV_QP_STATE}) ==
          "modify QP 101 RESET to ERR: there is no such transition");
    a.connect(b, {.state = IBV_QPS_INIT});
    ibv_qp_attr attributes{.qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_1024};
    CHECK(refusal_of(a, {attributes, kToRtr & ~IBV_QP_MIN_RNR_TIMER}) ==
          "modify QP 101 INIT to RTR: IBV_QP_MIN_RNR_TIMER is missing");
    CHECK(
        refusal_of(a, {attributes, kToRtr | IBV_QP_QKEY}).ends_with("IBV_QP_QKEY is not allowed"));
    CHECK(refusal_of(a, {attributes, kToRtr | IBV_QP_RATE_LIMIT}).ends_with("is not allowed"));
    attributes.min_rnr_timer = 32;
    CHECK(refusal_of(a, {attributes, kToRtr}).ends_with("min_rnr_timer is 32, outside 0 to 31"));
    CHECK(a.qp.state() == IBV_QPS_INIT);
    CHECK(a.query().path_mtu == 0);
}

TEST_CASE("Only the transitions of the state diagram exist") {
    const auto type = GENERATE(IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD);
    // Rows are the current state and columns the next, both in the order of ibv_qp_state.
    const std::vector<std::string> diagram{"xx.....", "xxx...x", "x..x..x", "x..xx.x",
                                           "x..xx.x", "",        "x.....x"};
    for (const auto from :
         {IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_SQD, IBV_QPS_ERR}) {
        std::string row;
        for (int to = IBV_QPS_RESET; to <= IBV_QPS_ERR; ++to) {
            Pair pair({type});
            pair.a.connect(pair.b, {.state = from});
            if (from > IBV_QPS_RTS) pair.a.move_to(from);
            row += refusal_of(pair.a, {{ibv_qp_state(to)}, IBV_QP_STATE})
                           .ends_with("no such transition")
                       ? '.'
                       : 'x';
        }
        CHECK(row == diagram[from]);
    }
}

TEST_CASE_METHOD(Pair, "The error state flushes both queues, and what is posted later") {
    connect(a, b);
    network.workers_sleep = GENERATE(false, true);
    Work unsignalled = transfer(IBV_WR_SEND, 8);
    unsignalled.flags = 0;
    a.post(unsignalled);
    a.post_receive(1, {});
    network.run_for(1ms);
    a.post(unsignalled);
    a.move_to(IBV_QPS_ERR);
    CHECK(a.send_cq.statuses() == Statuses(2, IBV_WC_WR_FLUSH_ERR));
    CHECK(a.receive_cq.statuses() == Statuses{IBV_WC_WR_FLUSH_ERR});
    for (int round = 0; round < 2; ++round) {
        CHECK(run({unsignalled}) == Statuses{IBV_WC_WR_FLUSH_ERR});
        a.post_receive(2, {});
        network.run();
        CHECK(a.receive_cq.statuses() == Statuses{IBV_WC_WR_FLUSH_ERR});
    }
    CHECK(a.events.empty());

    a.move_to(IBV_QPS_RESET);
    b.move_to(IBV_QPS_RESET);
    connect(a, b, {.psn = 5});
    CHECK(run({transfer(IBV_WR_RDMA_WRITE, 3000)}) == kSucceeded);
    CHECK(arrived(3000));
}

TEST_CASE_METHOD(Pair, "The first packet in RTR raises COMM_EST, and sends wait for RTS") {
    a.connect(b, {});
    b.connect(a, {.state = IBV_QPS_RTR});
    b.post({IBV_WR_RDMA_WRITE});
    CHECK(run({transfer(IBV_WR_RDMA_WRITE, 3000)}) == kSucceeded);
    CHECK(b.events == Events{IBV_EVENT_COMM_EST});
    CHECK(b.qp.counters().sent_pkts == 1);
}

TEST_CASE_METHOD(Pair, "SQD finishes what has begun and holds the rest") {
    connect(a, b);
    left.budget = 1;
    a.post(transfer(IBV_WR_RDMA_WRITE, 4096));
    a.post(transfer(IBV_WR_RDMA_WRITE, 8192));
    network.step();
    a.modify({{.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1},
              IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY});
    CHECK(a.query().sq_draining);
    CHECK(refusal_of(a, {{IBV_QPS_SQD}, IBV_QP_STATE}).ends_with("still draining"));
    CHECK(run({}) == kSucceeded);
    CHECK(a.events == Events{IBV_EVENT_SQ_DRAINED});
    CHECK(!arrived(4097));
    a.move_to(IBV_QPS_RTS);
    CHECK(run({}) == kSucceeded);
    CHECK(arrived(8192));
}

TEST_CASE_METHOD(Pair, "An armed connection migrates when its path dies") {
    connect(a, b, {.retry_count = 1});
    const auto arm = [](Endpoint& from, const Endpoint& to, uint32_t vlan) {
        from.modify(
            {.attributes = {.path_mig_state = IBV_MIG_REARM, .alt_port_num = 1, .alt_timeout = 14},
             .mask = IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE,
             .alternate_path = from.node.path_to(to.node, {.vlan = wire::VlanId(vlan)})});
    };
    const bool agreed = GENERATE(true, false);
    arm(a, b, 2);
    arm(b, a, agreed ? 2 : 3);
    CHECK(run({transfer(IBV_WR_RDMA_WRITE, 8)}) == kSucceeded);
    lose = [](const wire::Packet& packet) { return !packet.envelope.ethernet.vlan.tagged(); };
    CHECK(run({transfer(IBV_WR_RDMA_WRITE, 3000)}) ==
          Statuses{agreed ? IBV_WC_SUCCESS : IBV_WC_RETRY_EXC_ERR});
    CHECK(arrived(3000) == agreed);
    CHECK(a.events == Events{IBV_EVENT_PATH_MIG});
    CHECK(b.events == Events{agreed ? IBV_EVENT_PATH_MIG : IBV_EVENT_PATH_MIG_ERR});
}

TEST_CASE_METHOD(Pair, "An SRQ reports its limit once, and its QP its last WQE once") {
    Srq& srq = right.add_srq();
    Endpoint& receiver = right.add_qp({.srq = &srq});
    connect(a, receiver);
    for (uint64_t id = 0; id < 5; ++id) srq.ring.post(id, {theirs.sge(0, 8)});
    srq.queue.limit = 4;
    const Work send = transfer(IBV_WR_SEND, 8);
    run({send});
    CHECK(srq.events.empty());
    run({send, send});
    CHECK(srq.events == Events{IBV_EVENT_SRQ_LIMIT_REACHED});

    for (int round = 0; round < 2; ++round) receiver.move_to(IBV_QPS_ERR);
    run({send});
    CHECK(receiver.events == Events{IBV_EVENT_QP_LAST_WQE_REACHED});
    CHECK(receiver.receive_cq.statuses() == Statuses(3, IBV_WC_SUCCESS));
    CHECK(srq.queue.posted() == 2);
}

TEST_CASE_METHOD(Pair, "A CQ armed for solicited events hears of those alone, once") {
    connect(a, b);
    b.receive_cq.header.armed = abi::Armed::solicited;
    for (uint64_t id = 0; id < 3; ++id) b.post_receive(id, {});
    run({{IBV_WR_SEND}});
    CHECK(b.receive_cq.notifications == 0);
    for (int round = 0; round < 2; ++round) run({{.flags = abi::kSendSolicited}});
    CHECK(b.receive_cq.notifications == 1);
}

TEST_CASE_METHOD(Pair, "A fenced WRITE sends what the READ before it fetched") {
    connect(a, b);
    std::fill_n(theirs.bytes.data(), 3000, 9);
    CHECK(
        run({transfer(IBV_WR_RDMA_READ, 3000),
             {IBV_WR_RDMA_WRITE, {ours.sge(0, 3000)}, theirs.sge(3000, 3000), abi::kSendFence}}) ==
        kSucceeded);
    CHECK(std::ranges::count(theirs.bytes, 9) == 6000);
}

TEST_CASE_METHOD(Pair, "An ACK that finds no free buffer goes out later") {
    connect(a, b, {.timeout = 0});
    a.post(transfer(IBV_WR_RDMA_WRITE, 8));
    right.buffers = 0;
    network.run_for(20us);
    b.move_to(IBV_QPS_RTS);
    CHECK(!a.send_cq.poll());
    right.buffers = 1;
    CHECK(run({}) == kSucceeded);
}

TEST_CASE("UC loses whole messages, and goes on") {
    Pair pair({IBV_QPT_UC});
    connect(pair.a, pair.b);
    const size_t lost = GENERATE(1, 2, 3);
    pair.lose = [&](const wire::Packet&) { return pair.frames.size() == lost; };
    for (uint64_t id = 0; id < 2; ++id) pair.b.post_receive(id, {pair.theirs.sge(0, 4096)});
    Work bad_key = pair.transfer(IBV_WR_RDMA_WRITE, 8, 8192);
    ++bad_key.remote.lkey;
    CHECK(pair.run({pair.transfer(IBV_WR_SEND, 3000, 5), pair.transfer(IBV_WR_SEND, 2500),
                    bad_key}) == Statuses(3, IBV_WC_SUCCESS));

    const auto received = pair.b.receive_cq.poll_all();
    REQUIRE(received.size() == 1);
    CHECK(received[0].wr_id == 0);
    CHECK(received[0].byte_len == 2500);
    CHECK(pair.arrived(2500));
    CHECK(pair.b.qp.state() == IBV_QPS_RTS);
    CHECK(pair.b.qp.counters().sent_pkts == 0);
    check_told(pair.b, Blame::elsewhere, "names no MR");

    CHECK(pair.run({pair.transfer(IBV_WR_RDMA_READ, 8)}) == Statuses{IBV_WC_LOC_QP_OP_ERR});
    CHECK(pair.a.qp.state() == IBV_QPS_SQE);
}

TEST_CASE("UD") {
    Pair pair({IBV_QPT_UD});
    Endpoint& b = pair.b;
    connect(pair.a, b);
    Work work = pair.transfer(IBV_WR_SEND_WITH_IMM, 100);
    work.immediate = 77;
    work.datagram = {pair.left.add_address_handle(pair.right), b.qp.number, kQkey};
    b.post_receive(1, {pair.theirs.sge(0, 140)});

    SECTION("puts the network header in front of the payload") {
        const auto network =
            GENERATE(wire::NetworkType::grh, wire::NetworkType::ipv6, wire::NetworkType::ipv4);
        const uint32_t size = work.sges[0].length = GENERATE(0, 24, 100);
        work.datagram->ah_key = pair.left.add_address_handle(pair.right, {.network = network});
        work.datagram->qkey = GENERATE(uint32_t{kQkey}, 1U << 31);
        CHECK(pair.run({work}) == kSucceeded);
        const abi::Cqe entry = b.receive_cq.poll().value();
        CHECK(entry.byte_len == 40 + size);
        CHECK(entry.wc_flags == (IBV_WC_GRH | IBV_WC_WITH_IMM));
        CHECK(entry.immediate == 77);
        CHECK(entry.source_qpn == pair.a.qp.number);
        Frame expected(network == wire::NetworkType::ipv4 ? 20 : 0);
        expected.insert(expected.end(), &pair.frames[0][14], &pair.frames[0][54 - expected.size()]);
        expected.insert(expected.end(), pair.ours.bytes.data(), &pair.ours.bytes[size]);
        expected.resize(Pair::kSize);
        CHECK(pair.theirs.bytes == expected);
    }
    SECTION("drops a wrong Q_Key") {
        work.datagram->qkey = 0x22;
        CHECK(pair.run({work}) == kSucceeded);
        CHECK(!b.receive_cq.poll());
        CHECK(pair.right.count(Counter::rx_drop_qkey) == 1);
        check_told(b, Blame::elsewhere, "its Q_Key is 0x22, and the QP's is 0x11111111");
    }
    SECTION("survives a datagram that is too long, and one that finds no receive") {
        work.sges[0].length = 101;
        pair.run({work});
        check_told(b, Blame::elsewhere,
                   "needs 141 bytes with its 40-byte header, and receive 0x1 holds 140");
        pair.run({work});
        check_told(b, Blame::elsewhere, "no receive is posted");
        CHECK(b.receive_cq.statuses() == Statuses{IBV_WC_LOC_LEN_ERR});
        CHECK(b.qp.state() == IBV_QPS_RTS);
    }
    SECTION("stops only its send queue after a wrong send") {
        Work wrong = work;
        const bool too_long = GENERATE(false, true);
        if (too_long) wrong.sges[0].length = 4097;
        if (!too_long) ++wrong.datagram->ah_key;
        pair.a.post_receive(1, {});
        CHECK(pair.run({wrong, work}) ==
              Statuses{too_long ? IBV_WC_LOC_LEN_ERR : IBV_WC_LOC_QP_OP_ERR, IBV_WC_WR_FLUSH_ERR});
        CHECK(pair.frames.empty());
        CHECK(!pair.a.receive_cq.poll());
        check_told(pair.a, Blame::program, too_long ? "active MTU of 4096" : "is destroyed");
        pair.a.move_to(IBV_QPS_RTS);
        CHECK(pair.run({work}) == kSucceeded);
    }
}

TEST_CASE_METHOD(Pair, "XRC delivers to the SRQ that each request names, within the domain") {
    Endpoint& sender = left.add_qp({IBV_QPT_XRC_SEND});
    Endpoint& target = right.add_qp({.type = IBV_QPT_XRC_RECV, .xrc_domain = this});
    connect(sender, target);
    Cq cqs[] = {Cq(4), Cq(4), Cq(4)};
    for (Cq& cq : cqs) {
        Srq& srq = right.add_srq();
        srq.queue.xrc_cq = &cq.queue;
        srq.queue.xrc_domain = &cq == &cqs[2] ? static_cast<void*>(&cq) : this;
        srq.ring.post(1, {theirs.sge(0, 3000)});
        Work work = transfer(IBV_WR_SEND, 3000);
        work.srq_number = srq.queue.number;
        sender.post(work);
    }
    network.run();
    CHECK(sender.send_cq.statuses() ==
          Statuses{IBV_WC_SUCCESS, IBV_WC_SUCCESS, IBV_WC_REM_INV_REQ_ERR});
    CHECK(cqs[0].statuses() == kSucceeded);
    CHECK(cqs[1].statuses() == kSucceeded);
    CHECK(!cqs[2].poll());
    CHECK(arrived(3000));
}

TEST_CASE_METHOD(Pair, "A bind completes only after the copies that another engine has asked for") {
    connect(a, b);
    run({transfer(IBV_WR_RDMA_WRITE, 100)});
    Endpoint& elsewhere = right.add_qp();
    transport::Engine other(right.tables, 1, {});
    other.receive(elsewhere.qp, parse_valid(frames.front()), 0);

    const uint32_t key = right.add_window(transport::KeyKind::window_1);
    b.post({.opcode = IBV_WR_BIND_MW,
            .immediate = key,
            .bind = {{theirs.address(), 100, theirs.key, key, 0, IBV_MW_TYPE_1}}});
    for (int turns = 0; turns < 3; ++turns) right.turn(Time(), {});
    CHECK(b.send_cq.statuses().empty());
    other.on_copies_done();
    right.turn(Time(), {});
    CHECK(b.send_cq.statuses() == kSucceeded);
}

TEST_CASE_METHOD(Pair, "A window of type 2 grants access until it is invalidated") {
    connect(a, b);
    const uint32_t key = right.add_window(transport::KeyKind::window_2) | 5;
    const Work bind{
        .opcode = IBV_WR_BIND_MW,
        .immediate = key,
        .bind = {{theirs.address(), 100, theirs.key, key, IBV_ACCESS_REMOTE_WRITE, IBV_MW_TYPE_2}}};
    const auto on_their_side = [&](const Work& work) {
        b.post(work);
        network.run();
        return b.send_cq.statuses();
    };
    CHECK(on_their_side(bind) == kSucceeded);
    Work write = transfer(IBV_WR_RDMA_WRITE, 100);
    write.remote.lkey = key;
    CHECK(run({write}) == kSucceeded);
    CHECK(arrived(100));

    SECTION("by the peer") {
        b.post_receive(1, {});
        CHECK(run({{.opcode = IBV_WR_SEND_WITH_INV, .immediate = key}}) == kSucceeded);
        const abi::Cqe entry = b.receive_cq.poll().value();
        CHECK(entry.wc_flags == IBV_WC_WITH_INV);
        CHECK(entry.immediate == key);
        CHECK(run({write}) == Statuses{IBV_WC_REM_ACCESS_ERR});
    }
    SECTION("by its owner") {
        CHECK(on_their_side({.opcode = IBV_WR_LOCAL_INV, .immediate = key}) == kSucceeded);
        CHECK(run({write}) == Statuses{IBV_WC_REM_ACCESS_ERR});
        check_told(b, Blame::elsewhere, "which is not bound");
    }
    SECTION("and can't be bound again before that") {
        CHECK(on_their_side(bind) == Statuses{IBV_WC_MW_BIND_ERR});
        check_told(b, Blame::program, "to be invalidated first");
    }
    SECTION("which an MR can't be") {
        b.post_receive(1, {});
        CHECK(run({{.opcode = IBV_WR_SEND_WITH_INV, .immediate = theirs.key}}) ==
              Statuses{IBV_WC_REM_ACCESS_ERR});
        check_told(b, Blame::elsewhere, "no window of type 2");
    }
}

TEST_CASE_METHOD(Pair, "A READ of 2 GiB starves no other QP, and outruns no earlier resend") {
    void* zeroes = ::mmap(nullptr, wire::kMaxMessage, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE(zeroes != MAP_FAILED);
    const ibv_sge all{reinterpret_cast<uint64_t>(zeroes), wire::kMaxMessage, 0x99900};
    transport::Key key(transport::KeyKind::region, kPd,
                       {{nullptr, all.addr}, all.addr, all.length, kAllAccess, all.lkey});
    for (Node* node : {&left, &right}) node->tables.keys.insert(key);

    // At this MTU it takes half of all PSNs.
    connect(a, b, {.mtu = IBV_MTU_256});
    lose = [this](const wire::Packet&) {
        return frames.size() <= 3 && last_sent().opcode == rc(Operation::read_response_only);
    };
    a.post(transfer(IBV_WR_RDMA_READ, 8, 8192));
    a.post({IBV_WR_RDMA_READ, {all}, all});
    for (int steps = 0; steps < 20; ++steps) network.step();
    CHECK(a.send_cq.statuses() == kSucceeded);

    Endpoint& other = left.add_qp();
    connect(other, right.add_qp());
    other.post(transfer(IBV_WR_RDMA_READ, 4096));
    const uint64_t before = b.qp.counters().sent_pkts;
    for (int steps = 0; steps < 8; ++steps) network.step();
    CHECK(other.send_cq.statuses() == kSucceeded);
    CHECK(b.qp.counters().sent_pkts > before + 100);

    for (Node* node : {&left, &right}) node->tables.keys.erase(key.number);
    ::munmap(zeroes, wire::kMaxMessage);
}

}  // namespace uroce::test
