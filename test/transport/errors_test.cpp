// Every NAK, error status and event, with its explanation.
#include <fmt/core.h>

#include "transport/pair.hpp"
#include "transport/qp_transitions.hpp"

namespace uroce::test {
namespace {

struct Connected : Pair {
    explicit Connected(const Connection& how = {}) { connect(a, b, how); }

    // The responder must refuse this request, and both QPs must stop.
    void check_refused(const Work& work, Syndrome nak, ibv_wc_status status, const Events& events) {
        CHECK(run({work, transfer(IBV_WR_RDMA_WRITE, 1)}) == Statuses{status, IBV_WC_WR_FLUSH_ERR});
        CHECK(last_sent().syndrome == nak);
        CHECK(a.qp.state() == IBV_QPS_ERR);
        CHECK(b.qp.state() == IBV_QPS_ERR);
        CHECK(b.events == events);
        // What follows the refused packet is dropped, and that is explained too.
        std::erase_if(b.explanations, [](const Explanation& explanation) {
            return explanation.text.ends_with("state ERR");
        });
    }
    void check_denied(const Work& work, const std::string& words) {
        check_refused(work, Syndrome::remote_access_error, IBV_WC_REM_ACCESS_ERR,
                      {IBV_EVENT_QP_ACCESS_ERR});
        check_told(a, Blame::program, "remote access error");
        check_told(b, Blame::elsewhere, words);
        CHECK(untouched());
    }
    // The request before this one must complete, and none after it may start.
    void check_local(Work work, ibv_wc_status status, const std::string& words) {
        work.flags = 0;
        CHECK(run({transfer(IBV_WR_RDMA_WRITE, 4), work, transfer(IBV_WR_RDMA_WRITE, 0)}) ==
              Statuses{IBV_WC_SUCCESS, status, IBV_WC_WR_FLUSH_ERR});
        CHECK(a.qp.state() == IBV_QPS_ERR);
        CHECK(b.qp.state() == IBV_QPS_RTS);
        std::erase_if(a.explanations, [](const Explanation& explanation) {
            return explanation.blame == Blame::elsewhere;
        });
        check_told(a, Blame::program, words);
    }
};

}  // namespace

TEST_CASE_METHOD(Connected, "A remote key is checked before any byte moves") {
    const auto opcode = GENERATE(IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD);
    Work work = transfer(opcode, opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? 8 : 4096);
    SECTION("unknown") {
        ++work.remote.lkey;
        check_denied(work, fmt::format("has key {:#x}, which names no MR", work.remote.lkey));
    }
    SECTION("past the end") {
        work.remote.addr = theirs.address(kSize + 8 - work.remote.length);
        check_denied(work, fmt::format("of {} bytes at {:#x} ends 8 bytes past MR {:#x}",
                                       work.remote.length, work.remote.addr, theirs.key));
    }
    SECTION("before the start") {
        work.remote.addr -= 16;
        check_denied(work, "starts 16 bytes before MR");
    }
    SECTION("without the right") {
        work.remote = right.add_region(kSize, IBV_ACCESS_LOCAL_WRITE).sge(0, 0);
        check_denied(work, "needs IBV_ACCESS_REMOTE_");
    }
    SECTION("in another PD") {
        work.remote = right.add_region(1, 0, kOtherPd).sge(0, 0);
        check_denied(work, "belongs to another PD");
    }
}

TEST_CASE_METHOD(Connected, "An empty READ or WRITE needs no key") {
    CHECK(run({{IBV_WR_RDMA_WRITE}, {IBV_WR_RDMA_READ}}) == Statuses(2, IBV_WC_SUCCESS));
    CHECK(a.explanations.size() + b.explanations.size() == 0);
}

TEST_CASE("An operation must be in qp_access_flags") {
    Connected pair({.access = 0});
    const auto opcode = GENERATE(IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_CMP_AND_SWP);
    pair.check_refused(pair.transfer(opcode, 8), Syndrome::invalid_request, IBV_WC_REM_INV_REQ_ERR,
                       {IBV_EVENT_QP_ACCESS_ERR});
    check_told(pair.b, Blame::elsewhere, "qp_access_flags lacks IBV_ACCESS_REMOTE_");
}

TEST_CASE_METHOD(Connected, "An atomic must be aligned") {
    check_refused(transfer(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, 4), Syndrome::invalid_request,
                  IBV_WC_REM_INV_REQ_ERR, {IBV_EVENT_QP_ACCESS_ERR});
    check_told(b, Blame::elsewhere, "not 8-byte aligned");
}

TEST_CASE_METHOD(Connected, "The ACK of a duplicate names no READ or atomic") {
    const auto opcode = GENERATE(IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD);
    run({transfer(IBV_WR_RDMA_WRITE, 8), transfer(IBV_WR_RDMA_WRITE, 8), transfer(opcode, 8)});
    const wire::Headers first = parse_valid(frames.front()).headers;
    forge(b, first, 8);
    CHECK(last_sent().opcode == rc(Operation::acknowledge));
    CHECK(last_sent().psn == first.psn + 1);
}

TEST_CASE_METHOD(Pair, "A responder holds its peer to max_dest_rd_atomic") {
    a.connect(b, {.reads = 4});
    b.connect(a, {.reads = 2});
    CHECK(run(std::vector(3, transfer(IBV_WR_RDMA_READ, 8))) ==
          Statuses{IBV_WC_SUCCESS, IBV_WC_SUCCESS, IBV_WC_REM_INV_REQ_ERR});
    CHECK(b.events == Events{IBV_EVENT_QP_ACCESS_ERR});
    check_told(b, Blame::elsewhere, "max_dest_rd_atomic, which is 2");
}

TEST_CASE_METHOD(Connected, "A receive that cannot take its message fails both ends") {
    const uint32_t size = GENERATE(20, 1500);
    const auto check_receive = [&](ibv_sge sge, Syndrome nak, ibv_wc_status theirs_gets,
                                   ibv_wc_status ours_gets, const std::string& words) {
        b.post_receive(0xab, {sge});
        b.post_receive(0xac, {sge});
        check_refused(transfer(IBV_WR_SEND, size), nak, ours_gets, {});
        CHECK(b.receive_cq.statuses() == Statuses{theirs_gets, IBV_WC_WR_FLUSH_ERR});
        check_told(b, Blame::program, words);
    };
    SECTION("too short") {
        check_receive(theirs.sge(0, size - 1), Syndrome::invalid_request, IBV_WC_LOC_LEN_ERR,
                      IBV_WC_REM_INV_REQ_ERR,
                      fmt::format("needs {} bytes, and receive 0xab holds {}", size, size - 1));
    }
    SECTION("read-only") {
        check_receive(right.add_region(size, 0).sge(0, size), Syndrome::remote_operational_error,
                      IBV_WC_LOC_PROT_ERR, IBV_WC_REM_OP_ERR, "needs IBV_ACCESS_LOCAL_WRITE");
    }
}

TEST_CASE_METHOD(Connected, "A malformed request gets an invalid-request NAK") {
    wire::Headers headers{
        .psn = wire::Psn(100), .rkey = theirs.key, .length = 2000, .address = theirs.address()};
    const auto send = [&](Operation operation, size_t size) {
        headers.opcode = rc(operation);
        forge(b, headers, size);
        headers.psn = headers.psn + 1;
    };
    std::string words;
    SECTION("reserved opcode") {
        send(Operation(0x15), 0);
        words = "does not support it";
    }
    SECTION("middle without first") {
        send(Operation::write_middle, 1024);
        words = "has not begun";
    }
    SECTION("first within a message") {
        send(Operation::write_first, 1024);
        send(Operation::send_only, 4);
        words = "a WRITE is still unfinished";
    }
    SECTION("payload that disagrees with the RETH") {
        send(Operation::write_only, 100);
        words = "100 bytes do not add up to a WRITE of 2000 bytes";
    }
    SECTION("longer than any message") {
        headers.length = wire::kMaxMessage + 1;
        send(Operation::read_request, 0);
        words = "2147483649 bytes is above";
    }
    CHECK(last_sent().syndrome == Syndrome::invalid_request);
    CHECK(last_sent().psn == headers.psn - 1);
    CHECK(b.events == Events{IBV_EVENT_QP_REQ_ERR});
    check_told(b, Blame::elsewhere, words);
}

TEST_CASE_METHOD(Pair, "Ends that disagree on the path MTU fail") {
    const bool ours_is_larger = GENERATE(false, true);
    a.connect(b, {.mtu = ours_is_larger ? IBV_MTU_2048 : IBV_MTU_512});
    b.connect(a, {.mtu = IBV_MTU_1024});
    SECTION("WRITE") {
        CHECK(run({transfer(IBV_WR_RDMA_WRITE, 4096)}) == Statuses{IBV_WC_REM_INV_REQ_ERR});
        CHECK(b.explanations.front().text.ends_with("the path MTU is 1024"));
        CHECK(untouched());
    }
    SECTION("READ") {
        CHECK(run({transfer(IBV_WR_RDMA_READ, 4096)}) == Statuses{IBV_WC_BAD_RESP_ERR});
        CHECK(a.explanations.front().text.find("with 1024 bytes does not answer READ") !=
              std::string::npos);
    }
}

TEST_CASE_METHOD(Connected, "A wrong work request fails in order, even if unsignalled") {
    Work work = transfer(GENERATE(IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ), 2000);
    SECTION("unknown L_Key") {
        work.sges[0].lkey = 0x7700;
        check_local(work, IBV_WC_LOC_PROT_ERR, "has key 0x7700, which names no MR");
    }
    SECTION("L_Key of another PD") {
        work.sges = {left.add_region(2000, kAllAccess, kOtherPd).sge(0, 2000)};
        check_local(work, IBV_WC_LOC_PROT_ERR, "belongs to another PD");
    }
    SECTION("SGE past its region") {
        work.sges.push_back(ours.sge(kSize - 4, 16));
        check_local(
            work, IBV_WC_LOC_PROT_ERR,
            fmt::format("SGE 1 of 16 bytes at {:#x} ends 12 bytes past MR", work.sges[1].addr));
    }
    SECTION("unmapped memory") {
        left.memory.unmap(ours.sge(1500, 1));
        check_local(work, IBV_WC_LOC_PROT_ERR, "unmapped or protected while registered");
    }
    SECTION("too long") {
        work.sges[0].length = wire::kMaxMessage + 1;
        check_local(work, IBV_WC_LOC_LEN_ERR, "2147483649 bytes is above the limit");
    }
    SECTION("short atomic") {
        check_local(transfer(IBV_WR_ATOMIC_CMP_AND_SWP, 4), IBV_WC_LOC_LEN_ERR,
                    "8 bytes for its result, not 4");
    }
    SECTION("unknown opcode") {
        check_local({IBV_WR_TSO}, IBV_WC_LOC_QP_OP_ERR, "RC QPs do not offer ibv_wr_opcode 10");
    }
}

TEST_CASE_METHOD(Connected, "Memory that is unmapped at the responder undoes what followed") {
    right.memory.unmap(theirs.sge(3000, 1));
    const auto opcode =
        GENERATE(IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_SEND, IBV_WR_ATOMIC_FETCH_AND_ADD);
    const bool send = opcode == IBV_WR_SEND;
    const Work work =
        opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? transfer(opcode, 8, 3000) : transfer(opcode, 4096);
    Work after = transfer(IBV_WR_RDMA_WRITE_WITH_IMM, 8, 8192);
    if (opcode == IBV_WR_RDMA_READ) after.flags |= abi::kSendFence;
    for (uint64_t id = 0; id < 2; ++id) b.post_receive(id, {theirs.sge(0, 4096)});

    CHECK(run({transfer(IBV_WR_RDMA_WRITE, 8), work, after}) ==
          Statuses{IBV_WC_SUCCESS, send ? IBV_WC_REM_OP_ERR : IBV_WC_REM_ACCESS_ERR,
                   IBV_WC_WR_FLUSH_ERR});
    CHECK(b.receive_cq.statuses() ==
          Statuses{send ? IBV_WC_LOC_PROT_ERR : IBV_WC_WR_FLUSH_ERR, IBV_WC_WR_FLUSH_ERR});
    CHECK(theirs.bytes[8192] == 0);
    check_told(b, Blame::program, "unmapped or protected while registered");
}

TEST_CASE_METHOD(Connected, "A responder whose process has ended falls silent") {
    right.memory.unmap(theirs.sge(0, kSize));
    right.memory.has_ended = true;
    const auto opcode =
        GENERATE(IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_SEND, IBV_WR_ATOMIC_FETCH_AND_ADD);
    b.post_receive(0, {theirs.sge(0, 4096)});
    CHECK(run({transfer(opcode, opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? 8 : 4096)}) ==
          Statuses{IBV_WC_RETRY_EXC_ERR});
    CHECK(b.events == Events{IBV_EVENT_QP_FATAL});
    CHECK(b.explanations.at(0).text.ends_with("has ended"));
    CHECK_FALSE(std::ranges::contains(b.explanations, Blame::program, &Explanation::blame));
}

TEST_CASE_METHOD(Connected, "A requester whose process has ended is not blamed") {
    left.memory.unmap(ours.sge(0, kSize));
    left.memory.has_ended = true;
    CHECK(run({transfer(IBV_WR_RDMA_WRITE, 4096)}) == Statuses{IBV_WC_LOC_PROT_ERR});
    check_told(a, Blame::elsewhere, "has ended");
}

TEST_CASE_METHOD(Connected, "A failed DMA read fails its own request, and no earlier one") {
    constexpr uint32_t kLarge = 1 << 17;
    left.overlaps_copies = right.overlaps_copies = GENERATE(false, true);
    left.budget = right.budget = 192;
    Region& here = left.add_region(3 * kLarge);
    Region& there = right.add_region(3 * kLarge);
    const bool reading = GENERATE(false, true);
    Region& source = reading ? there : here;
    Node& sender = reading ? right : left;
    std::ranges::fill(source.bytes, 9);
    sender.memory.unmap(source.sge(kLarge + 5000, 1));

    std::vector<Work> work;
    for (const uint32_t at : {0U, kLarge, 2 * kLarge})
        work.push_back({reading ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE,
                        {here.sge(at, kLarge)},
                        there.sge(at, kLarge)});
    CHECK(run(work) == Statuses{IBV_WC_SUCCESS,
                                reading ? IBV_WC_REM_ACCESS_ERR : IBV_WC_LOC_PROT_ERR,
                                IBV_WC_WR_FLUSH_ERR});
    const auto& target = (reading ? here : there).bytes;
    CHECK(std::ranges::count(target, 9) ==
          std::ranges::count(std::span(target).first(kLarge + 5000), 9));
    CHECK(std::ranges::count(target, 9) >= kLarge);
}

TEST_CASE_METHOD(Connected, "If a READ and a later WRITE fail together, the NAK names the READ") {
    right.overlaps_copies = true;
    right.memory.unmap(theirs.sge(0, kSize));
    a.post(transfer(IBV_WR_RDMA_READ, 1024));
    network.step();
    a.post(transfer(IBV_WR_RDMA_WRITE, 1024));
    // The response is held back until the WRITE arrives.
    const size_t budget = std::exchange(right.budget, 0);
    network.run_for(Network::kLatency);
    right.budget = budget;
    CHECK(run({}) == Statuses{IBV_WC_REM_ACCESS_ERR, IBV_WC_WR_FLUSH_ERR});
    CHECK(right.overlapped_turns == 1);
}

TEST_CASE_METHOD(Connected, "A READ stops when its region is deregistered") {
    right.budget = 1;
    a.post(transfer(IBV_WR_RDMA_READ, kSize));
    while (frames.size() < 3) network.step();
    right.tables.keys.erase(theirs.entry.number);
    CHECK(run({}) == Statuses{IBV_WC_REM_ACCESS_ERR});
    CHECK(ours.bytes[2048] == 1);
    check_told(b, Blame::elsewhere, "names no MR");
}

TEST_CASE("Silence gives RETRY_EXC_ERR at the time that the settings imply") {
    const auto [timeout, retries, effective] =
        GENERATE(table<uint8_t, uint8_t, unsigned>({{14, 7, 14}, {18, 0, 18}, {1, 3, 12}}));
    Connected pair({.timeout = timeout, .retry_count = retries, .vlan = wire::VlanId(100)});
    pair.lose = [](const wire::Packet&) { return true; };
    pair.a.post(pair.transfer(IBV_WR_SEND, 8));
    pair.network.run_for((retries + 1) * wire::timeout_from_code(effective) - 1us);
    CHECK(!pair.a.send_cq.poll());
    pair.network.run_for(2us);
    CHECK(pair.a.send_cq.statuses() == Statuses{IBV_WC_RETRY_EXC_ERR});
    CHECK(pair.frames.size() == retries + 1U);
    CHECK(pair.a.qp.counters().retransmitted_pkts == retries);
    check_told(pair.a, Blame::elsewhere,
               fmt::format("retries exceeded: {} frames to 192.0.2.2 on VLAN 100 got no answer",
                           retries + 1));
}

TEST_CASE("A peer that is busy replaying an old READ is not taken for dead") {
    Connected pair({.retry_count = 1});
    CHECK(pair.run({pair.transfer(IBV_WR_RDMA_READ, Pair::kSize)}) == Statuses{IBV_WC_SUCCESS});
    // The replay takes about ten timeouts, and the ACK of the WRITE waits behind it.
    pair.b.modify({{.rate_limit = 200}, IBV_QP_RATE_LIMIT});
    pair.network.inject(pair.frames.front());
    CHECK(pair.run({pair.transfer(IBV_WR_RDMA_WRITE, 8)}) == Statuses{IBV_WC_SUCCESS});
    CHECK(pair.left.count(Counter::local_ack_timeout_err) > 2);
}

TEST_CASE("Timeout 0 waits for ever") {
    Connected pair({.timeout = 0});
    pair.lose = [](const wire::Packet&) { return true; };
    CHECK(pair.run({pair.transfer(IBV_WR_SEND, 8)}).empty());
    CHECK(pair.frames.size() == 1);
}

TEST_CASE("RNR NAKs wait the responder's delay, and have a budget of their own") {
    const uint8_t budget = GENERATE(0, 2, 7);
    Connected pair({.retry_count = 0, .rnr_retry = budget, .rnr_timer = 20});
    pair.a.post(pair.transfer(IBV_WR_SEND, 8));
    pair.network.run_for(10 * 10240us);
    CHECK(pair.last_sent().syndrome == wire::rnr_syndrome(20));
    CHECK(pair.left.count(Counter::rcvd_rnr_err) == (budget == 7 ? 10U : budget + 1U));
    CHECK(pair.right.count(Counter::send_rnr_err) == pair.left.count(Counter::rcvd_rnr_err));
    CHECK(pair.left.count(Counter::send_rnr_err) == 0);
    check_told(pair.b, Blame::elsewhere, "no receive is posted");
    check_told(pair.a, Blame::elsewhere, budget == 7 ? "RNR NAK" : "RNR retries exceeded");
    pair.b.post_receive(1, {pair.theirs.sge(0, 8)});
    CHECK(pair.run({}) == Statuses{budget == 7 ? IBV_WC_SUCCESS : IBV_WC_RNR_RETRY_EXC_ERR});
}

TEST_CASE_METHOD(Connected, "One loss gets one NAK, and no timeout") {
    lose = [this](const wire::Packet&) { return frames.size() == 3; };
    CHECK(run({transfer(IBV_WR_RDMA_WRITE, 8192)}) == Statuses{IBV_WC_SUCCESS});
    CHECK(arrived(8192));
    CHECK(parse_valid(frames[8]).headers.syndrome == Syndrome::sequence_error);
    CHECK(left.count(Counter::packet_seq_err) == 1);
    CHECK(left.count(Counter::local_ack_timeout_err) == 0);
    check_told(a, Blame::elsewhere, "resending from PSN 102");
    check_told(b, Blame::elsewhere, "PSN 102 was expected");

    const transport::QpCounters& sender = a.qp.counters();
    CHECK(sender.sent_pkts == 14);
    CHECK(sender.retransmitted_pkts == 6);
    CHECK(sender.sent_bytes == frames[0].size() + 13 * frames[1].size());
    CHECK(b.qp.counters().rcvd_pkts == 13);
    CHECK(b.qp.counters().rcvd_bytes == sender.sent_bytes - frames[2].size());
    CHECK(b.qp.counters().dropped_pkts == 5);
}

TEST_CASE_METHOD(Connected, "A frame that is not the QP's is dropped, counted and explained") {
    wire::Headers headers{.opcode = rc(Operation::send_only),
                          .destination_qp = wire::Qpn{b.qp.number},
                          .psn = wire::Psn(100)};
    Connection path;
    const auto check_dropped = [&](Counter reason, const std::string& words) {
        for (int i = 0; i < 1000; ++i)
            network.inject(build_frame(left.path_to(right, path).envelope, headers));
        network.run();
        CHECK(right.count(reason) == 1000);
        CHECK(b.qp.counters().dropped_pkts == 1000);
        CHECK(b.explanations.size() == 1);
        CHECK(frames.empty());
        check_told(b, Blame::elsewhere, words);
    };
    SECTION("VLAN") {
        path.vlan = wire::VlanId(7);
        check_dropped(Counter::rx_drop_wrong_path,
                      "from 192.0.2.1 on VLAN 7: it went to 192.0.2.2, and the QP's path is from "
                      "192.0.2.1 to");
    }
    SECTION("P_Key") {
        headers.pkey = 0x8001;
        check_dropped(Counter::rx_drop_pkey, "P_Key is 0x8001");
    }
    SECTION("service") {
        headers.opcode = wire::opcode(wire::Service::uc, Operation::send_only);
        check_dropped(Counter::rx_drop_wrong_service, "this RC QP takes no such opcode");
    }
    SECTION("state") {
        b.move_to(IBV_QPS_RESET);
        check_dropped(Counter::rx_drop_qp_not_ready, "in state RESET");
    }
    SECTION("stale ACK") {
        headers.opcode = rc(Operation::acknowledge);
        check_dropped(Counter::rx_drop_stale_response, "no request awaits that PSN");
    }
}

TEST_CASE_METHOD(Pair, "Drops on many QPs share one budget of explanations") {
    size_t told = 0;
    for (int i = 0; i < 50; ++i) {
        Endpoint& idle = right.add_qp();
        forge(idle, {.opcode = rc(Operation::send_only)});
        told += idle.explanations.size();
    }
    CHECK(told == 32);
}

TEST_CASE_METHOD(Connected, "A corrupt send queue index breaks the QP, watched or not") {
    network.workers_sleep = GENERATE(false, true);
    CHECK(run({transfer(IBV_WR_RDMA_WRITE, 8)}) == Statuses{IBV_WC_SUCCESS});
    a.publish(GENERATE(0U, 1000U));
    CHECK(run({}).empty());
    CHECK(a.qp.state() == IBV_QPS_ERR);
    CHECK(a.events == Events{IBV_EVENT_QP_FATAL});
    check_told(a, Blame::program, "index of its send queue");
}

TEST_CASE_METHOD(Connected, "A corrupt receive queue index posts nothing") {
    b.receives.header().produced = 1000;
    forge(b, {.opcode = rc(Operation::send_only), .psn = wire::Psn(100)});
    CHECK(wire::is_rnr(last_sent().syndrome));
}

TEST_CASE("A path MTU above the port's is lowered, but an unknown one is left to be refused") {
    const wire::Mtu active(IBV_MTU_1024);
    ibv_qp_attr attributes{.path_mtu = IBV_MTU_4096};
    CHECK(transport::fit_attributes(attributes, IBV_QP_PATH_MTU, active).size() == 1);
    CHECK(attributes.path_mtu == IBV_MTU_1024);
    attributes.path_mtu = ibv_mtu(7);
    CHECK(transport::fit_attributes(attributes, IBV_QP_PATH_MTU, active).empty());
}

TEST_CASE("A CQ that overruns stops its QP, and keeps what it held") {
    Pair pair({.cq_depth = 4});
    connect(pair.a, pair.b);
    CHECK(pair.run(std::vector(6, pair.transfer(IBV_WR_RDMA_WRITE, 8))) ==
          Statuses(4, IBV_WC_SUCCESS));
    CHECK(pair.a.send_cq.events == Events{IBV_EVENT_CQ_ERR});
    CHECK(pair.a.events == Events{IBV_EVENT_QP_FATAL});
    check_told(pair.a, Blame::program, "CQ has overrun");
}

}  // namespace uroce::test
