// The verbs library's side of the rings. The test plays the worker.
#include "support/catch.hpp"
#include "support/rig.hpp"
#include "verbs/completion_ring.hpp"
#include "verbs/receive_ring.hpp"
#include "verbs/send_ring.hpp"

namespace uroce::verbs {
namespace {

using Catch::Matchers::EndsWith;
using Ids = std::vector<uint64_t>;
using test::Sges;

constexpr uint32_t kKnownKey = 0x100, kUnknownKey = 0x200;

// Stands in for the library's Context.
struct Host {
    template <class... Args>
    int fail_verb(int error, fmt::format_string<Args...> format, const Args&... args) {
        explained.push_back(fmt::vformat(format, fmt::make_format_args(args...)));
        return errno = error;
    }
    void scatter(const abi::Cqe& entry) { scattered.push_back(entry.wr_id); }
    static bool gather(const ibv_sge& sge, uint8_t* to) {
        if (sge.lkey == kKnownKey) std::ranges::copy(test::bytes_of(sge), to);
        return sge.lkey == kKnownKey;
    }

    std::vector<std::string> explained;
    Ids scattered;
};

// Each limit has spare room: 3 requests, 2 SGEs and 8 inline bytes were asked for.
struct Queues {
    static constexpr uint32_t kSlots = 4, kStride = 128;

    Queues() {
        sends.open(host, 17, send_ring, {3, 0, 2, 0, 8}, {kSlots, 0, 3, 0, 16});
        open_receives(ReceiveRing<Host>::Kind::of_a_qp);
    }
    void open_receives(ReceiveRing<Host>::Kind kind) {
        receives.open(host, kind, {2, 3});
        receives.adopt(receive_ring, {3, kSlots});
    }

    ibv_sge sge(size_t offset, uint32_t length, uint32_t key = kKnownKey) const {
        return {reinterpret_cast<uint64_t>(text.data() + offset), length, key};
    }
    int add(ibv_wr_opcode opcode, Sges sges = {}, unsigned flags = 0, uint64_t wr_id = 0) {
        return sends.add({.wr_id = wr_id,
                          .sg_list = sges.data(),
                          .num_sge = static_cast<int>(sges.size()),
                          .opcode = opcode,
                          .send_flags = flags});
    }
    int post_receive(uint64_t wr_id) {
        ibv_recv_wr wr{.wr_id = wr_id}, *next = &wr;
        const int error = receives.add(next);
        receives.publish();
        return error;
    }

    // What the worker finds.
    uint32_t published(bool running = true) {
        sends.publish_needs_doorbell(running);
        return send_ring.header().produced;
    }
    const abi::SendWqe& wqe(uint32_t index) const {
        return *reinterpret_cast<abi::SendWqe*>(send_ring.slot(index));
    }
    const ibv_sge* sges_of(uint32_t index) const {
        return reinterpret_cast<const ibv_sge*>(&wqe(index) + 1);
    }
    std::string payload_in_slot(uint32_t index) const {
        if (!(wqe(index).flags & abi::kSendInline)) return "none";
        return {reinterpret_cast<const char*>(sges_of(index) + wqe(index).sge_count),
                wqe(index).length};
    }

    std::string text = "abcdefghijklmnopqrstuvwxyz" + std::string(100, '.');
    Host host;
    test::OwnedRing send_ring{kSlots, kStride}, receive_ring{kSlots, kStride};
    SendRing<Host> sends;
    ReceiveRing<Host> receives;
    abi::CompletionCounts polled{};
};

TEST_CASE_METHOD(Queues, "a send queue fills, and takes more as slots are freed, lap after lap") {
    for (uint32_t index = 0; index < kSlots - 1; ++index) add(IBV_WR_SEND, {}, 0, 100 + index);
    for (uint32_t index = kSlots - 1; index < 5 * kSlots; ++index) {
        REQUIRE(add(IBV_WR_SEND, {}, 0, 100 + index) == 0);
        REQUIRE(add(IBV_WR_SEND, {}, 0, 999) == ENOMEM);
        REQUIRE(published() == index + 1);
        const uint32_t oldest = index + 1 - kSlots;
        REQUIRE(sends.wr_id(oldest) == 100 + oldest);
        sends.free_before(oldest + 1);
    }
}

TEST_CASE_METHOD(Queues, "a bad request takes no slot, and spares those before it") {
    add(IBV_WR_SEND, {sge(0, 2)});
    CHECK(add(ibv_wr_opcode(IBV_WR_DRIVER1)) == EINVAL);
    CHECK(add(IBV_WR_SEND, Sges(4)) == EINVAL);
    CHECK(add(IBV_WR_SEND, {sge(0, 9), sge(0, 8)}, IBV_SEND_INLINE) == EINVAL);
    CHECK(add(IBV_WR_SEND, {sge(0, UINT32_MAX), sge(0, 2)}, IBV_SEND_INLINE) == EINVAL);
    CHECK(add(IBV_WR_BIND_MW) == EINVAL);
    for (const unsigned flags : {0U, unsigned{IBV_SEND_INLINE}})
        CHECK(sends.add({.num_sge = -1, .opcode = IBV_WR_SEND, .send_flags = flags}) == EINVAL);
    CHECK(host.explained.size() == 7);
    CHECK(published() == 1);
    CHECK(payload_in_slot(0) == "ab");
}

TEST_CASE_METHOD(Queues, "using spare room works, and is explained once without touching errno") {
    errno = 0;
    const auto error = [&] {
        int sum = 0;
        for (int i = 0; i < 2; ++i)
            sum += add(IBV_WR_SEND, Sges(3)) + add(IBV_WR_SEND, {sge(0, 16)}, IBV_SEND_INLINE);
        return sum + errno;
    }();
    CHECK(error == 0);
    REQUIRE(host.explained.size() == 3);
    CHECK_THAT(host.explained[0],
               EndsWith("3 SGEs are more than the max_send_sge of 2 that was asked for"));
    CHECK_THAT(host.explained[1], EndsWith("max_inline_data of 8 that was asked for"));
    CHECK_THAT(host.explained[2], EndsWith("max_send_wr of 3 that was asked for"));
}

TEST_CASE_METHOD(Queues, "the worker sees a batch only once it is published, with one doorbell") {
    send_ring.header().doorbell_wanted = 1;
    add(IBV_WR_SEND);
    sends.abandon_batch();
    CHECK_FALSE(sends.publish_needs_doorbell(true));
    add(IBV_WR_SEND);
    CHECK(send_ring.header().produced == 0);
    CHECK(sends.publish_needs_doorbell(true));
    add(IBV_WR_SEND);
    CHECK_FALSE(sends.publish_needs_doorbell(true));
    CHECK(send_ring.header().produced == 2);
}

TEST_CASE_METHOD(Queues, "inline data is taken at once, and another small payload at the publish") {
    add(IBV_WR_SEND, {sge(0, 2, kUnknownKey), sge(23, 3, kUnknownKey)}, IBV_SEND_INLINE);
    add(IBV_WR_RDMA_WRITE, {sge(0, 2), sge(23, 3)});
    add(IBV_WR_RDMA_READ, {sge(0, 2)}, IBV_SEND_INLINE);
    text[0] = 'A';
    published();
    CHECK(payload_in_slot(0) == "abxyz");
    CHECK(payload_in_slot(1) == "Abxyz");
    CHECK(wqe(1).sge_count == 2);  // so that the worker still checks the keys
    CHECK(payload_in_slot(2) == "none");
}

TEST_CASE_METHOD(Queues, "a payload is left to the worker unless it fits, and can be read now") {
    constexpr uint32_t kRoom = kStride - sizeof(abi::SendWqe) - sizeof(ibv_sge);
    add(IBV_WR_SEND, {sge(0, kRoom)});
    add(IBV_WR_SEND, {sge(0, kRoom + 1)});
    add(IBV_WR_SEND, {sge(0, 1), sge(1, 1, kUnknownKey)});
    published();
    add(IBV_WR_SEND, {sge(0, 1)});
    published(false);
    CHECK(payload_in_slot(0) == text.substr(0, kRoom));
    for (const uint32_t index : {1, 2, 3}) CHECK(payload_in_slot(index) == "none");
}

TEST_CASE_METHOD(Queues, "no payload is copied early behind a READ, an atomic or a fence") {
    const auto [opcode, flags] = GENERATE(table<ibv_wr_opcode, unsigned>({
        {IBV_WR_RDMA_READ, 0},
        {IBV_WR_ATOMIC_FETCH_AND_ADD, 0},
        {IBV_WR_SEND, IBV_SEND_FENCE},
    }));
    add(opcode, {sge(0, 8)}, flags);
    add(IBV_WR_SEND, {sge(0, 2)});
    published();
    sends.free_before(1);
    add(IBV_WR_SEND, {sge(0, 2)});
    published();
    CHECK(payload_in_slot(0) == "none");
    CHECK(payload_in_slot(1) == "none");
    CHECK(payload_in_slot(2) == "ab");
}

TEST_CASE_METHOD(Queues, "a length of 4 GiB or more cannot pass for a short one") {
    add(IBV_WR_SEND, {sge(0, UINT32_MAX), sge(0, 2)});
    published();
    CHECK(wqe(0).length == UINT32_MAX);
    CHECK(payload_in_slot(0) == "none");
}

TEST_CASE_METHOD(Queues, "an atomic's operands reach the worker, and its result has 8 bytes") {
    ibv_sge result = sge(0, 64);
    ibv_send_wr wr{.sg_list = &result, .num_sge = 1};
    wr.wr.atomic = {.remote_addr = 0x1000, .compare_add = 5, .swap = 6, .rkey = 7};
    for (const ibv_wr_opcode opcode : {IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD}) {
        wr.opcode = opcode;
        sends.add(wr);
    }
    published();
    CHECK(wqe(0).rdma.compare == 5);
    CHECK(wqe(0).rdma.swap_or_add == 6);
    CHECK(wqe(1).rdma.swap_or_add == 5);
    CHECK(wqe(1).rdma.rkey == 7);
    CHECK(sges_of(1)->length == 8);
    CHECK(host.explained.size() == 1);
}

TEST_CASE_METHOD(Queues, "a list of receives stops at the first that fails") {
    Sges sges{sge(0, 1), sge(1, 2), sge(3, 3), sge(6, 4)};
    ibv_recv_wr last{3}, bad{2, &last, sges.data(), GENERATE(4, -1)},
        first{1, &bad, sges.data(), 2};
    ibv_recv_wr* next = &first;
    CHECK(receives.add(next) == EINVAL);
    CHECK(next == &bad);
    receives.publish();
    CHECK(receive_ring.header().produced == 1);
    CHECK(receives.oldest_wr_id() == 1);
    CHECK(reinterpret_cast<ibv_sge*>(receive_ring.slot(0) + sizeof(abi::ReceiveWqe))[1].length ==
          2);
}

TEST_CASE_METHOD(Queues, "an SRQ's slot comes free when the worker takes it, a QP's at the poll") {
    const bool shared = GENERATE(false, true);
    if (shared) open_receives(ReceiveRing<Host>::Kind::shared);
    for (uint32_t id = 0; id < kSlots; ++id) REQUIRE(post_receive(id) == 0);
    CHECK(post_receive(9) == ENOMEM);
    receive_ring.header().consumed = 1;
    if (!shared) {
        CHECK(post_receive(9) == ENOMEM);
        receives.free_before(1);
    }
    CHECK(post_receive(kSlots) == 0);
    CHECK(post_receive(9) == ENOMEM);
    CHECK(receives.oldest_wr_id() == 1);
}

struct Completions {
    void open(uint32_t depth) { cq.adopt(ring, depth); }
    void complete(const Queues* qp, uint64_t wr_id, uint8_t flags = 0) {
        wire::store_raw(
            ring.slot(ring.header().produced++),
            abi::Cqe{.wr_id = wr_id, .qp_cookie = reinterpret_cast<uint64_t>(qp), .flags = flags});
    }
    uint32_t waiting() const { return ring.header().produced - ring.header().consumed; }
    Ids poll_all() {
        Ids ids;
        while (cq.peek()) cq.pop(host, [&](const abi::Cqe&, uint64_t id) { ids.push_back(id); });
        return ids;
    }

    Host host;
    Queues a, b;
    test::OwnedRing ring{8, sizeof(abi::Cqe)};
    CompletionRing<Queues> cq;
};

TEST_CASE_METHOD(Completions, "a send's completion frees the unsignaled slots before it") {
    open(8);
    for (const uint64_t id : {10, 11, 12}) a.add(IBV_WR_SEND, {}, 0, id);
    a.published();
    complete(&a, 1, abi::kCqeSend);
    CHECK(poll_all() == Ids{11});
    CHECK(a.sends.freed() == 2);
    CHECK(a.sends.has_outstanding());
    complete(&a, 2, abi::kCqeSend);
    CHECK(poll_all() == Ids{12});
    CHECK_FALSE(a.sends.has_outstanding());
    CHECK(a.polled.sends == 2);
}

TEST_CASE_METHOD(Completions, "a payload in a completion lands at its poll, or never") {
    open(8);
    complete(&a, 1, abi::kCqeInlineScatter);
    complete(&b, 2, abi::kCqeInlineScatter);
    complete(nullptr, 3);  // from an XRC SRQ
    cq.peek();
    cq.discard(b, 1);
    CHECK(host.scattered.empty());
    CHECK(poll_all() == Ids{1, 3});
    CHECK(host.scattered == Ids{1});
    CHECK(a.receives.freed() == 1);
}

TEST_CASE_METHOD(Completions, "a destroyed QP's entries make room at once, and are never polled") {
    // Whether they stay in the ring depends on how many slots it has beyond its depth.
    const uint32_t depth = GENERATE(5, 6, 8);
    open(depth);
    for (int lap = 0; lap < 8; ++lap) {
        for (uint64_t id = 0; id < 5; ++id) complete(id % 2 ? &a : &b, id);
        cq.discard(b, 3);
        REQUIRE(waiting() == 2);
        // The worker fills the room, for a new QP at the old one's address.
        Ids expected{1, 3};
        while (waiting() < depth) complete(&b, expected.emplace_back(10 + waiting()));
        REQUIRE(poll_all() == expected);
        REQUIRE(waiting() == 0);
    }
}

}  // namespace
}  // namespace uroce::verbs
