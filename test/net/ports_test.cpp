// The built-in switch, and a DPDK port whose driver is a pair of rings that the test holds.
#include <rte_eth_ring.h>
#include <rte_ethdev.h>

#include <array>
#include <vector>

#include "fabric/switch.hpp"
#include "net/ethdev.hpp"
#include "support/catch.hpp"
#include "support/eal.hpp"
#include "wire/packet.hpp"

namespace uroce::net {
namespace {

using fabric::Switch;
using Frame = std::vector<uint8_t>;
using Frames = std::vector<Frame>;

rte_mempool* pool() {
    static rte_mempool* const shared = [] {
        test::start_eal();
        return rte_pktmbuf_pool_create("frames", 1023, 0, 0, 4608, SOCKET_ID_ANY);
    }();
    return shared;
}

// Every test gives back every mbuf.
struct NoLeak {
    ~NoLeak() { CHECK(rte_mempool_full(frames)); }
    rte_mempool* frames = pool();
};

Frame frame(uint8_t to, uint8_t from, uint32_t vlan = 0, size_t size = 64) {
    Frame bytes(size, 0x5a);
    wire::build_ethernet(bytes,
                         {{{2, 0, 0, 0, 0, to}}, {{2, 0, 0, 0, 0, from}}, wire::VlanId(vlan)},
                         wire::EtherType::roce_v1);
    return bytes;
}

rte_mbuf* to_mbuf(wire::Bytes bytes) {
    rte_mbuf* mbuf = rte_pktmbuf_alloc(pool());
    std::ranges::copy(bytes, rte_pktmbuf_append(mbuf, bytes.size()));
    return mbuf;
}

Frames consume(std::span<rte_mbuf*> mbufs) {
    Frames frames;
    for (rte_mbuf* mbuf : mbufs) {
        const auto* bytes = rte_pktmbuf_mtod(mbuf, const uint8_t*);
        frames.emplace_back(bytes, bytes + mbuf->data_len);
        rte_pktmbuf_free(mbuf);
    }
    return frames;
}

size_t transmit(worker::Port& port, const Frames& frames, unsigned queue = 0) {
    std::vector<rte_mbuf*> mbufs;
    std::ranges::transform(frames, std::back_inserter(mbufs), to_mbuf);
    const size_t taken = port.transmit(queue, mbufs);
    consume(std::span(mbufs).subspan(taken));
    return taken;
}

Frames receive(worker::Port& port, unsigned queue = 0) {
    std::array<rte_mbuf*, 512> mbufs{};
    return consume(std::span(mbufs).first(port.receive(queue, mbufs)));
}

TEST_CASE("A bottleneck delays, then marks, then drops") {
    using namespace std::chrono_literals;
    fabric::Bottleneck port({.bits_per_second = 8'000'000'000,
                             .queue_bytes = 10000,
                             .mark_from = 2000,
                             .mark_all_from = 3000});
    const Time start(1s);
    for (int queued = 0; queued < 10; ++queued) {
        const auto passage = port.admit(start, 1000).value();
        CHECK(passage.release == start + (queued + 1) * 1us);
        CHECK(passage.congested == (queued >= 3));
    }
    CHECK(!port.admit(start, 1));
    CHECK(port.admit(start + 1s, 1000)->release == start + 1s + 1us);
}

TEST_CASE_METHOD(NoLeak, "the switch floods until it has learnt a station on that VLAN") {
    Switch fabric(pool(), 2);
    const auto a = fabric.attach(), b = fabric.attach(), c = fabric.attach();
    transmit(*a, {frame(2, 1, 100)});
    CHECK(receive(*a).empty());
    CHECK(receive(*b) == Frames{frame(2, 1, 100)});
    CHECK(receive(*c) == Frames{frame(2, 1, 100)});

    transmit(*b, {frame(1, 2, 100), frame(1, 2, 200)}, 1);
    CHECK(receive(*a, 0).empty());
    CHECK(receive(*a, 1) == Frames{frame(1, 2, 100), frame(1, 2, 200)});
    CHECK(receive(*c, 1) == Frames{frame(1, 2, 200)});
}

TEST_CASE_METHOD(NoLeak, "a full queue of the switch holds the sender back and loses nothing") {
    Switch fabric(pool(), 1);
    const auto a = fabric.attach(), b = fabric.attach();
    const size_t taken = transmit(*a, Frames(600, frame(2, 1)));
    CHECK(taken == pool()->size / 4);
    CHECK(receive(*b).size() == taken);
    CHECK(transmit(*a, {frame(2, 1)}) == 1);
}

struct RingPort : NoLeak {
    using Ring = std::unique_ptr<rte_ring, void (*)(rte_ring*)>;
    static constexpr unsigned kRoom = 4;

    RingPort() {
        static unsigned made = 0;
        const std::string name = std::to_string(made++);
        const std::array rings{arriving.get(), leaving.get()};
        id = rte_eth_from_rings(name.c_str(), &rings[0], 1, &rings[1], 1, 0);
        port = open_ethdev("net_ring_" + name, pool(), 2, 1500).port;
    }
    static Ring make_ring(const char* name) {
        return {rte_ring_create(name, kRoom, SOCKET_ID_ANY, RING_F_EXACT_SZ), rte_ring_free};
    }
    Frames sent() const {
        std::array<rte_mbuf*, kRoom> mbufs{};
        return consume(std::span(mbufs).first(rte_ring_dequeue_burst(
            leaving.get(), reinterpret_cast<void**>(mbufs.data()), kRoom, nullptr)));
    }

    Ring arriving = make_ring("arriving");
    Ring leaving = make_ring("leaving");
    uint16_t id = 0;
    std::unique_ptr<worker::Port> port;
};

TEST_CASE_METHOD(RingPort, "a frame arrives in one piece with its tag, whatever the driver did") {
    const Frame whole = frame(1, 2, 0, 1000);
    rte_mbuf* chained = to_mbuf(std::span(whole).first(20));
    rte_pktmbuf_chain(chained, to_mbuf(std::span(whole).subspan(20)));
    rte_mbuf* stripped = to_mbuf(frame(1, 2, 0, 60));
    stripped->ol_flags = RTE_MBUF_F_RX_VLAN | RTE_MBUF_F_RX_VLAN_STRIPPED;
    stripped->vlan_tci = 100;
    rte_mbuf* giant = to_mbuf(Frame(4000));
    rte_pktmbuf_chain(giant, to_mbuf(Frame(4000)));
    for (rte_mbuf* mbuf : {chained, giant, stripped}) rte_ring_enqueue(arriving.get(), mbuf);

    CHECK(receive(*port) == Frames{whole, frame(1, 2, 100, 64)});
    CHECK(port->missed() == 1);
}

TEST_CASE_METHOD(RingPort, "a short burst leaves the rest with the caller") {
    CHECK(port->queues() == 1);
    CHECK(transmit(*port, Frames(6, frame(2, 1))) == kRoom);
    CHECK(sent().size() == kRoom);
}

TEST_CASE_METHOD(RingPort, "a frame past the MTU is dropped, and does not hold up the next") {
    const Frame largest = frame(2, 1, 100, 1518);
    CHECK(transmit(*port, {largest, frame(2, 1, 100, 1519), frame(3, 1)}) == 3);
    CHECK(sent() == Frames{largest, frame(3, 1)});
}

TEST_CASE_METHOD(RingPort, "without a link, frames do not pile up") {
    rte_eth_dev_set_link_down(id);
    CHECK_FALSE(port->link().up);
    CHECK(transmit(*port, Frames(6, frame(2, 1))) == 6);
    sent();
    rte_eth_dev_set_link_up(id);
    CHECK(port->link().up);
}

TEST_CASE_METHOD(RingPort, "a wrong name gets the list of ports") {
    CHECK_THROWS_WITH(open_ethdev("net_none", pool(), 1, 1500),
                      Catch::Matchers::StartsWith("DPDK has no port \"net_none\" and could not "
                                                  "probe it; it has net_ring_"));
}

}  // namespace
}  // namespace uroce::net
