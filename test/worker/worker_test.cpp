// A frame's way through running workers, and how they sleep and wake.
#include "running_nic.hpp"
#include "support/errors.hpp"

namespace uroce::worker {
namespace {

using addressing::NextHop;
using Catch::Matchers::EndsWith;

Frames take_all(FrameRing& ring) {
    Frames frames;
    for (rte_mbuf* frame = nullptr; ring.pop({&frame, 1}); free_frame(frame))
        frames.emplace_back(contents(frame).begin(), contents(frame).end());
    return frames;
}

Frame with_bad_icrc(Frame frame) {
    frame.back() ^= 1;
    return frame;
}

TEST_CASE_METHOD(RunningNic, "a WRITE from the port lands, and its ACK leaves through the port") {
    const unsigned owner = GENERATE(0, 1);
    const uint32_t qpn = add_qp(owner).number;
    for (uint32_t psn = 0; psn < 3; ++psn) {
        await_sleep();
        port.inject({write(qpn, psn)});
        const Frames sent = await_sent(1);
        CHECK(psns_of(sent) == Psns{psn});
        CHECK(test::parse_valid(sent[0]).envelope.ethernet == outbound.envelope.ethernet);
        CHECK(region.bytes[psn] == psn);
    }
    // The QP's worker does the counting, whichever has the port.
    CHECK(count(Counter::rcvd_bytes, owner) == 3 * write(qpn, 0).size());
    CHECK(count(Counter::sent_pkts, owner) == 3);
    CHECK(count(Counter::rcvd_pkts, 1 - owner) == 0);
}

TEST_CASE_METHOD(RunningNic, "frames for a busy worker wait for it, and keep their order") {
    constexpr uint32_t kFrames = 2000;  // more than the ring between two workers holds
    const uint32_t qpn = add_qp(1).number;
    Frames writes;
    for (const uint32_t psn : first_psns(kFrames)) writes.push_back(write(qpn, psn));
    workers[1].call([&] {
        port.inject(writes);
        std::this_thread::sleep_for(20ms);
    });
    await_count(Counter::rcvd_pkts, kFrames, 1);
    CHECK(count(Counter::out_of_sequence, 1) == 0);
    CHECK(region.bytes[kFrames - 1] == uint8_t(kFrames - 1));
}

TEST_CASE_METHOD(RunningNic, "a multicast reaches each member once, on whichever worker") {
    const std::vector members{&add_qp(1, IBV_QPT_UD), &add_qp(0, IBV_QPT_UD),
                              &add_qp(1, IBV_QPT_UD)};
    wire::Envelope envelope = inbound;
    envelope.destination = *wire::Gid::parse("239.0.0.1");
    envelope.ethernet.destination = {{1, 0, 0x5e, 0, 0, 1}};
    const auto set_members = [&](const GroupMembers& qps) {
        for (Worker& worker : workers)
            worker.call([&] { queues[worker.index].set_members(envelope.destination, qps); });
    };
    const Frame datagram = test::build_frame(
        envelope, {.opcode = wire::opcode(wire::Service::ud, wire::Operation::send_only),
                   .destination_qp = wire::Qpn::multicast,
                   .qkey = test::kQkey});

    set_members(std::make_shared<std::vector<transport::Qp*>>(members));
    port.inject({datagram});
    await_count(Counter::out_of_buffer, 2, 1);
    set_members(nullptr);
    port.inject({datagram});
    await_count(Counter::rx_drop_unknown_gid, 1);
    await_sleep();
    for (transport::Qp* qp : members)
        workers[qp->engine].call([&] { CHECK(qp->counters().rcvd_pkts == 1); });
}

TEST_CASE_METHOD(RunningNic, "a frame that no QP may see is counted and explained") {
    const uint32_t qpn = add_qp(0).number;
    wire::Envelope envelope = inbound;
    const auto check_dropped = [&](const Frame& frame, Counter counter, const std::string& reason) {
        port.inject({frame});
        await_count(counter, 1);
        CHECK_THAT(notes().at(0), EndsWith(reason));
        // Had the QP seen it, this would be a duplicate.
        port.inject({write(qpn, 0)});
        CHECK(psns_of(await_sent(1)) == Psns{0});
        CHECK(count(Counter::duplicate_request) == 0);
    };
    SECTION("another MAC") {
        envelope.ethernet.destination.bytes[5] = 9;
        check_dropped(write(qpn, 0, envelope), Counter::rx_drop_other_mac,
                      "02:00:00:00:00:09 is not that GID's MAC");
    }
    SECTION("another VLAN") {
        envelope.ethernet.vlan = wire::VlanId(5);
        check_dropped(write(qpn, 0, envelope), Counter::rx_drop_other_vlan, "on VLAN 5");
    }
    SECTION("another address") {
        envelope.destination.bytes[15] = 9;
        check_dropped(write(qpn, 0, envelope), Counter::rx_drop_unknown_gid, "GID or group");
    }
    SECTION("an unknown QP") {
        check_dropped(write(qpn + 1, 0), Counter::rx_drop_unknown_qp, "there is no such QP");
    }
    SECTION("a wrong ICRC") {
        check_dropped(with_bad_icrc(write(qpn, 0)), Counter::rx_drop_icrc, "(both in wire order)");
    }
    SECTION("cut short") {
        Frame frame = write(qpn, 0);
        frame.pop_back();
        check_dropped(frame, Counter::rx_drop_malformed, "are wrong");
    }
}

TEST_CASE_METHOD(RunningNic, "a wrong ICRC is noticed after a frame has changed workers") {
    port.inject({with_bad_icrc(write(add_qp(1).number, 0))});
    await_count(Counter::rx_drop_icrc, 1, 1);
    CHECK(count(Counter::rcvd_pkts, 1) == 0);
}

TEST_CASE("a device can be told to accept a wrong ICRC") {
    RunningNic nic({.accepts_bad_icrc = true});
    nic.port.inject({with_bad_icrc(nic.write(nic.add_qp(0).number, 0))});
    CHECK(psns_of(nic.await_sent(1)) == Psns{0});
    CHECK(nic.count(Counter::rx_bad_icrc_accepted) == 1);
}

TEST_CASE_METHOD(RunningNic, "a flood of ARP cannot keep a datagram from QP 1") {
    constexpr size_t kFlood = 400;
    Frame arp(60), lldp(60);
    wire::build_ethernet(arp, inbound.ethernet, wire::EtherType::arp);
    wire::build_ethernet(lldp, inbound.ethernet, wire::EtherType{0x88cc});
    const Frame datagram = write(value(wire::Qpn::gsi), 0);
    port.inject(Frames(kFlood, arp));
    port.inject({datagram, lldp});
    await_count(Counter::rx_drop_other_protocol, 1);

    CHECK(control_wakes > 0);
    CHECK(take_all(nic.management_datagrams) == Frames{datagram});
    const Frames kept = take_all(nic.other_frames);
    CHECK(kept.at(0) == arp);
    CHECK(count(Counter::rx_drop_overload) == kFlood - kept.size());
}

TEST_CASE_METHOD(RunningNic, "nothing passes while the link is down, or to an unknown neighbour") {
    const uint32_t qpn = add_qp(0).number;
    nic.plugged_in = false;
    send({1});
    port.inject({write(qpn, 0)});
    await_count(Counter::rx_drop_link_down, 1);
    nic.plugged_in = true;
    send({2}, 0);
    send({3});
    CHECK(psns_of(await_sent(1)) == Psns{3});
    CHECK(count(Counter::tx_drop_link_down) == 1);
    CHECK(count(Counter::tx_drop_no_neighbor) == 1);
}

TEST_CASE_METHOD(RunningNic, "a frame goes to the port, back to the device, or both") {
    send({1}, NextHop::kLoopback);
    send({2}, NextHop::kLoopback | NextHop::kPort);
    send({3}, NextHop::kPort);
    CHECK(psns_of(await_sent(2)) == Psns{2, 3});
    await_count(Counter::rx_drop_other_mac, 2);  // they have the peer's
}

TEST_CASE_METHOD(RunningNic, "a full port holds a QP back, and loses none of its frames") {
    constexpr uint32_t kFrames = 3000;  // more than a worker can queue
    const unsigned owner = GENERATE(0, 1);
    port.longest_burst = 0;
    port.inject({read(add_qp(owner).number, kFrames)});
    REQUIRE(eventually([&] { return count(Counter::sent_pkts, owner) > 0; }));
    await_sleep();
    CHECK(count(Counter::sent_pkts, owner) < kFrames / 2);

    // Nothing tells the worker of this.
    port.longest_burst = 7;
    CHECK(psns_of(await_sent(kFrames)) == first_psns(kFrames));
}

TEST_CASE_METHOD(RunningNic, "without mbufs a QP waits, and goes on once there are some") {
    const uint32_t qpn = add_qp(0).number;
    FrameQueue hoard, rest;
    workers[0].call([&] {
        port.inject({read(qpn, 100)});
        for (rte_mbuf* frame = nullptr; pool.allocate({&frame, 1});)
            if (!hoard.push(frame)) rest.push(frame);
        queues[0].send(write(kPeerQpn, 0), NextHop::kPort);
    });
    CHECK(count(Counter::tx_drop_overload) == 1);
    REQUIRE(eventually([&] { return count(Counter::tx_waits_for_buffers) > 0; }));
    await_sleep();
    CHECK(port.sent_count() == 0);

    while (hoard.size() > 0) free_frame(hoard.take());
    CHECK(psns_of(await_sent(100)) == first_psns(100));
}

TEST_CASE("a long READ brings the right bytes, whether or not a helper may copy them") {
    RunningNic nic({.with_helper = GENERATE(false, true)});
    std::iota(nic.region.bytes.begin(), nic.region.bytes.end(), 0);
    const uint32_t frames = nic.region.bytes.size() / nic.kMtu;
    for (size_t i = 0; i < frames; ++i) nic.region.bytes[i * nic.kMtu] = i;
    nic.port.inject({nic.read(nic.add_qp(0).number, frames)});
    Frame bytes;
    for (const Frame& frame : nic.await_sent(frames)) {
        const wire::Bytes payload = test::parse_valid(frame).payload;
        bytes.insert(bytes.end(), payload.data(), payload.data() + payload.size());
    }
    CHECK((bytes == nic.region.bytes));
}

TEST_CASE("a sleeping worker polls a port that cannot wake it") {
    RunningNic nic({.port_signals_arrivals = false});
    const uint32_t qpn = nic.add_qp(0).number;
    nic.await_sleep();
    nic.port.inject({nic.write(qpn, 0)});
    CHECK(psns_of(nic.await_sent(1)) == Psns{0});
}

TEST_CASE_METHOD(RunningNic, "no post is missed, at whatever moment the worker falls asleep") {
    add_qp(GENERATE(0, 1), IBV_QPT_UC);
    for (uint32_t psn = 0; psn < 100; ++psn) {
        psn % 10 == 0 ? await_sleep() : std::this_thread::sleep_for(psn * 4us);
        post();
        REQUIRE(psns_of(await_sent(1)) == Psns{psn});
    }
}

TEST_CASE_METHOD(RunningNic, "a call that fails throws in its caller, and the worker goes on") {
    CHECK(error_of([&] { workers[0].call([] { fail(EDOM, "a test"); }); }) == EDOM);
    await_sleep();
    send({1});
    CHECK(psns_of(await_sent(1)) == Psns{1});
}

}  // namespace
}  // namespace uroce::worker
