// ATOMIC WRITE and FLUSH, the specification's memory placement extensions.
#include "transport/pair.hpp"

namespace uroce::test {
namespace {

using abi::kFlushGlobal;
using abi::kFlushPersistent;
using abi::kFlushRange;
using abi::kFlushRegion;

constexpr uint64_t kValue = 0x1122334455667788;

struct Placing : Pair {
    explicit Placing(const Connection& how = {}) { connect(a, b, how); }

    // The SGE gives the length, and nothing else.
    Work atomic_write(size_t offset = 0) const {
        Work work = transfer(IBV_WR_ATOMIC_WRITE, sizeof kValue, offset);
        work.swap_or_add = kValue;
        return work;
    }
    Work flush(uint8_t level = kFlushRange, uint8_t type = kFlushGlobal) const {
        Work work = transfer(abi::kWrFlush, kSize);
        work.immediate = abi::Feth{type, level}.encode();
        return work;
    }
    Work either() const { return GENERATE(false, true) ? flush() : atomic_write(); }
    uint64_t word(size_t offset = 0) const {
        return wire::load_raw<uint64_t>(&theirs.bytes[offset]);
    }

    void check_refused(const Work& work, ibv_wc_status status, const std::string& words) {
        CHECK(run({work}) == Statuses{status});
        CHECK(b.qp.state() == IBV_QPS_ERR);
        check_told(b, Blame::elsewhere, words);
        CHECK(untouched());
    }
    // The PSNs of the responses so far, counted from the first PSN.
    std::vector<uint32_t> answered() const {
        std::vector<uint32_t> psns;
        for (const Frame& frame : frames) {
            const wire::Headers headers = parse_valid(frame).headers;
            if (wire::describe(headers.opcode).is_response())
                psns.push_back(headers.psn.value() - Connection().psn);
        }
        return psns;
    }
};

}  // namespace

TEST_CASE_METHOD(Placing, "An ATOMIC WRITE stores its word after the WRITEs before it") {
    CHECK(run({transfer(IBV_WR_RDMA_WRITE, 3000), atomic_write(2992)}) ==
          Statuses(2, IBV_WC_SUCCESS));
    CHECK(arrived(2992));
    CHECK(word(2992) == kValue);
    CHECK(word(3000) == 0);
}

TEST_CASE_METHOD(Placing, "A placement request takes one PSN, and gets an empty READ response") {
    const Work work = either();
    const Frame before = ours.bytes;
    CHECK(run({work, work}) == Statuses(2, IBV_WC_SUCCESS));
    CHECK(answered() == std::vector<uint32_t>{0, 1});
    const wire::Packet response = parse_valid(frames.back());
    CHECK(response.headers.opcode == rc(Operation::read_response_only));
    CHECK(response.headers.msn == 2);
    CHECK(response.payload.empty());
    CHECK(ours.bytes == before);
}

TEST_CASE_METHOD(Placing, "A lost placement request or response is made up for") {
    const Work work = either();
    // Without a request behind it, only the timer shows the loss.
    std::vector requests{work, transfer(IBV_WR_RDMA_WRITE, 8, 8)};
    requests.resize(GENERATE(1, 2));
    const bool response = GENERATE(false, true);
    lose = [&, lost = false](const wire::Packet& packet) mutable {
        return wire::describe(packet.headers.opcode).is_response() == response &&
               !std::exchange(lost, true);
    };
    CHECK(run(requests) == Statuses(requests.size(), IBV_WC_SUCCESS));
    const bool is_implied = response && requests.size() == 2;
    CHECK(left.count(Counter::retransmitted_pkts) == (is_implied ? 0 : requests.size()));
    CHECK(word() == (work.opcode == abi::kWrFlush ? 0 : kValue));
}

TEST_CASE_METHOD(Placing, "A duplicate placement request is answered, and not carried out") {
    run({either()});
    std::ranges::fill(theirs.bytes, 0);
    network.inject(frames.front());
    network.run();
    CHECK(answered() == std::vector<uint32_t>{0, 0});
    CHECK(last_sent().opcode == rc(Operation::read_response_only));
    CHECK(right.count(Counter::duplicate_request) == 1);
    CHECK(untouched());
}

TEST_CASE_METHOD(Placing, "A requester counts placement requests against max_rd_atomic") {
    const Work work = either();
    for (int i = 0; i < 10; ++i) a.post(work);
    lose = [](const wire::Packet&) { return true; };
    network.run_for(1ms);
    CHECK(frames.size() == Connection().reads);
}

TEST_CASE("A responder counts ATOMIC WRITEs against max_dest_rd_atomic, but no FLUSH") {
    Placing pair({.reads = 2});
    const auto arrive_together = [&](std::initializer_list<Operation> operations) {
        wire::Psn psn(Connection().psn);
        for (const Operation operation : operations) {
            const wire::Headers headers{.opcode = rc(operation),
                                        .destination_qp = wire::Qpn{pair.b.qp.number},
                                        .psn = std::exchange(psn, psn + 1),
                                        .feth = kFlushGlobal,
                                        .rkey = pair.theirs.key,
                                        .length = 8,
                                        .address = pair.theirs.address()};
            pair.network.inject(build_frame(pair.left.path_to(pair.right).envelope, headers,
                                            Frame(operation == Operation::flush ? 0 : 8)));
        }
        pair.network.run();
    };
    using enum Operation;
    SECTION("as Soft-RoCE sends them") {
        arrive_together({flush, atomic_write, flush, flush, atomic_write, flush});
        CHECK(pair.answered() == std::vector<uint32_t>{1, 3, 4, 5});
        CHECK(pair.b.qp.state() == IBV_QPS_RTS);
    }
    SECTION("too many") {
        arrive_together({atomic_write, atomic_write, atomic_write});
        CHECK(pair.last_sent().syndrome == Syndrome::invalid_request);
    }
}

TEST_CASE("A responder without resources takes no placement request") {
    Placing pair({.reads = 0});
    pair.check_refused(pair.either(), IBV_WC_REM_INV_REQ_ERR, "max_dest_rd_atomic, which is 0");
}

TEST_CASE_METHOD(Placing, "An ATOMIC WRITE needs one aligned word that it may write") {
    Work work = atomic_write();
    SECTION("a misaligned address") {
        check_refused(atomic_write(4), IBV_WC_REM_INV_REQ_ERR, "is not 8-byte aligned");
        check_told(a, Blame::program, "the address is not 8-byte aligned");
    }
    SECTION("an aligned IOVA for misaligned memory") {
        transport::Key shifted(transport::KeyKind::region, kPd,
                               {{&right.memory, theirs.address(4)}, 0, 8, kAllAccess, 0x7700});
        right.tables.keys.insert(shifted);
        work.remote = {0, 8, 0x7700};
        check_refused(work, IBV_WC_REM_INV_REQ_ERR, "the memory behind IOVA 0x0 is not");
        right.tables.keys.erase(shifted.number);
    }
    SECTION("past the end") {
        work.remote.addr += kSize;
        check_refused(work, IBV_WC_REM_ACCESS_ERR, "ends 8 bytes past MR");
    }
    SECTION("a region without the right") {
        work.remote = right.add_region(8, kAllAccess & ~IBV_ACCESS_REMOTE_WRITE).sge(0, 8);
        check_refused(work, IBV_WC_REM_ACCESS_ERR, "needs IBV_ACCESS_REMOTE_WRITE");
    }
    SECTION("memory that takes no single store") {
        right.memory.stores_twice = true;
        check_refused(work, IBV_WC_REM_OP_ERR, "can store a word twice");
    }
    SECTION("another length at the requester") {
        CHECK(run({transfer(IBV_WR_ATOMIC_WRITE, 16)}) == Statuses{IBV_WC_LOC_LEN_ERR});
        check_told(a, Blame::program, "an ATOMIC WRITE has 8 bytes, not 16");
    }
    SECTION("another length on the wire") {
        const auto [length, size] = GENERATE(table<uint32_t, size_t>({{8, 4}, {16, 8}, {0, 0}}));
        forge(b,
              {.opcode = rc(Operation::atomic_write),
               .psn = wire::Psn(Connection().psn),
               .rkey = theirs.key,
               .length = length,
               .address = theirs.address()},
              size);
        CHECK(last_sent().syndrome == Syndrome::invalid_request);
        check_told(b, Blame::elsewhere, "both must be 8");
        CHECK(untouched());
    }
}

TEST_CASE("A placement request must be in qp_access_flags") {
    Placing pair({.access = kAllAccess & ~(IBV_ACCESS_REMOTE_WRITE | abi::kAccessFlushGlobal)});
    const Work work = pair.either();
    pair.check_refused(work, IBV_WC_REM_INV_REQ_ERR,
                       work.opcode == abi::kWrFlush ? "lacks IBV_ACCESS_FLUSH_GLOBAL"
                                                    : "lacks IBV_ACCESS_REMOTE_WRITE");
}

TEST_CASE("A FLUSH needs the right for each placement type, and a range unless it is for all") {
    Placing pair({.access = kAllAccess | abi::kAccessFlushPersistent});
    const uint8_t level = GENERATE(kFlushRange, kFlushRegion);
    Work work = pair.flush(level);
    SECTION("past the end") {
        ++work.remote.addr;
        if (level == kFlushRegion) {
            CHECK(pair.run({work}) == kSucceeded);
        } else {
            pair.check_refused(work, IBV_WC_REM_ACCESS_ERR, "ends 1 bytes past MR");
        }
    }
    SECTION("a wrong key, even for no bytes") {
        ++work.remote.lkey;
        work.sges.clear();
        pair.check_refused(work, IBV_WC_REM_ACCESS_ERR, "names no MR");
    }
    SECTION("a region without the right") {
        work.remote = pair.right.add_region(8, kAllAccess & ~abi::kAccessFlushGlobal).sge(0, 8);
        pair.check_refused(work, IBV_WC_REM_ACCESS_ERR, "needs IBV_ACCESS_FLUSH_GLOBAL");
    }
    SECTION("persistence") {
        pair.check_refused(pair.flush(level, kFlushGlobal | kFlushPersistent),
                           IBV_WC_REM_ACCESS_ERR, "needs IBV_ACCESS_FLUSH_PERSISTENT");
    }
    SECTION("an unknown type or level") {
        work.immediate = GENERATE(0x00, 0x05, 0x21);
        pair.check_refused(work, IBV_WC_REM_INV_REQ_ERR, "no known placement type");
    }
}

TEST_CASE("A window can allow a FLUSH, but never a persistent one") {
    constexpr uint32_t kBoth = abi::kAccessFlushGlobal | abi::kAccessFlushPersistent;
    Placing pair({.access = kBoth});
    const uint32_t key = pair.right.add_window(transport::KeyKind::window_1);
    pair.b.post({.opcode = IBV_WR_BIND_MW,
                 .immediate = key,
                 .bind = {{pair.theirs.address(), Pair::kSize, pair.theirs.key, key, kBoth,
                           IBV_MW_TYPE_1}}});
    pair.network.run();
    std::vector requests{pair.flush(), pair.flush(kFlushRange, kFlushPersistent)};
    for (Work& work : requests) work.remote.lkey = key;
    CHECK(pair.run(requests) == Statuses{IBV_WC_SUCCESS, IBV_WC_REM_ACCESS_ERR});
}

TEST_CASE_METHOD(Placing, "A placement request fails with a WRITE before it that did not land") {
    right.memory.unmap(theirs.sge(64, 8));
    CHECK(run({transfer(IBV_WR_RDMA_WRITE, 8, 64), either()}) ==
          Statuses{IBV_WC_REM_ACCESS_ERR, IBV_WC_WR_FLUSH_ERR});
    CHECK(answered() == std::vector<uint32_t>{0});
    CHECK(untouched());
}

TEST_CASE_METHOD(Placing, "XRC has the placement requests, and UC lacks them") {
    Work work = either();
    Endpoint& sender = left.add_qp({IBV_QPT_XRC_SEND});
    connect(sender, right.add_qp({.type = IBV_QPT_XRC_RECV, .xrc_domain = this}));
    Srq& srq = right.add_srq();
    srq.queue.xrc_domain = this;
    work.srq_number = srq.queue.number;
    Endpoint& unreliable = left.add_qp({IBV_QPT_UC});
    connect(unreliable, right.add_qp({IBV_QPT_UC}));

    for (Endpoint* each : {&sender, &unreliable}) each->post(work);
    network.run();
    CHECK(sender.send_cq.statuses() == kSucceeded);
    CHECK(word() == (work.opcode == abi::kWrFlush ? 0 : kValue));
    CHECK(unreliable.send_cq.statuses() == Statuses{IBV_WC_LOC_QP_OP_ERR});
}

}  // namespace uroce::test
