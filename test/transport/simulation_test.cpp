// Whole connections in virtual time: reliability under faults, and congestion control.
#include "transport/simulation.hpp"

#include <cstdlib>

#include "fabric/bottleneck.hpp"
#include "transport/pair.hpp"
#include "wire/ecn.hpp"

namespace uroce::test {
namespace {

uint64_t number_from_environment(const char* name, uint64_t otherwise) {
    const char* text = std::getenv(name);
    return text ? std::stoull(text) : otherwise;
}

struct Incast {
    double utilisation = 0;  // by frames that were accepted
    double fairness = 0;
    uint64_t losses = 0;
};

// Eight senders keep their queues full of WRITEs to one port, from the same instant on.
Incast run_incast(uint64_t bits_per_second, Duration span, bool congestion_control) {
    constexpr uint32_t kMessage = 65536;
    constexpr uint32_t kDepth = 16;
    constexpr size_t kFrameSize = 4096 + 58;
    Incast result;
    Network network;
    Node& sink = network.add_node();
    sink.tables.congestion_control = congestion_control;
    const Region& target = sink.add_region(kMessage);

    struct Sender {
        Endpoint& endpoint;
        Endpoint& peer;
        Work write;
    };
    std::vector<Sender> senders;
    for (int i = 0; i < 8; ++i) {
        Node& node = network.add_node();
        node.tables.congestion_control = congestion_control;
        // A frame each microsecond: a link of 33 Gb/s.
        node.budget = 1;
        senders.push_back(
            {node.add_qp(),
             sink.add_qp(),
             {IBV_WR_RDMA_WRITE, {node.add_region(kMessage).sge(0, kMessage)}, target.sge(0, 0)}});
        Sender& sender = senders.back();
        connect(sender.endpoint, sender.peer, {.mtu = IBV_MTU_4096, .psn = 0});
        for (uint32_t posted = 0; posted < kDepth; ++posted) sender.endpoint.post(sender.write);
    }

    fabric::Bottleneck port({bits_per_second});
    network.link = [&](Frame& frame, const wire::Packet& packet) -> std::vector<Duration> {
        if (packet.envelope.ethernet.destination.bytes[5] != sink.number)
            return {Network::kLatency};
        const auto passage = port.admit(network.now, frame.size());
        result.losses += !passage;
        if (!passage) return {};
        if (passage->congested) wire::mark_congestion(frame);
        return {passage->release - network.now + Network::kLatency};
    };
    for (const Time end = network.now + span; network.step(end);)
        for (Sender& sender : senders)
            while (sender.endpoint.send_cq.poll() && sender.endpoint.qp.state() == IBV_QPS_RTS)
                sender.endpoint.post(sender.write);

    double sum = 0;
    double squares = 0;
    for (Sender& sender : senders) {
        const double accepted = sender.peer.query().rq_psn;
        sum += accepted;
        squares += accepted * accepted;
    }
    result.utilisation =
        sum * kFrameSize * 8 / (bits_per_second * std::chrono::duration<double>(span).count());
    result.fairness = sum * sum / (senders.size() * squares);
    return result;
}

struct Marked : Pair {
    Marked() {
        network.link = [this](Frame& frame, const wire::Packet&) {
            frames.push_back(frame);
            if (marking) wire::mark_congestion(frame);
            return std::vector{Network::kLatency};
        };
    }
    Duration time_to_write(unsigned messages) {
        const Time start = network.now;
        for (unsigned i = 0; i < messages; ++i) a.post(transfer(IBV_WR_RDMA_WRITE, kSize));
        network.run();
        const auto entries = a.send_cq.poll_all();
        REQUIRE(entries.size() == messages);
        CHECK(entries.back().status == IBV_WC_SUCCESS);
        return Time(Duration(entries.back().timestamp)) - start;
    }

    bool marking = true;
};

}  // namespace

TEST_CASE("RC delivers the right bytes, once and in order, whatever the network does",
          "[simulation]") {
    const uint64_t first = number_from_environment("UROCE_FIRST_SEED", 0);
    const uint64_t seeds = number_from_environment("UROCE_SEEDS", 500);
    Coverage coverage;
    for (uint64_t seed = first; seed < first + seeds; ++seed) {
        INFO("UROCE_FIRST_SEED=" << seed << " UROCE_SEEDS=1 repeats this");
        REQUIRE_NOTHROW(simulate(seed, coverage));
    }
    if (seeds < 100) return;
    for (const uint64_t count :
         {coverage.timeouts, coverage.sequence_naks, coverage.implied_naks, coverage.rnr_naks,
          coverage.duplicates, coverage.cnps, coverage.atomic_writes, coverage.flushes})
        CHECK(count > seeds);
    CHECK(coverage.overlapped_turns > seeds / 10);
    CHECK(coverage.dependent_requests > 0);
    CHECK(coverage.pieces_copied_at_post > 0);
    for (const uint64_t count : {coverage.long_outages_survived, coverage.retries_exceeded,
                                 coverage.failed_yet_executed, coverage.failed_halfway})
        CHECK(count > seeds / 200);
}

TEST_CASE("DCQCN shares a port among eight senders, fully, fairly and with few losses",
          "[incast]") {
    const auto [gigabits, span] = GENERATE(table<uint64_t, Duration>({{1, 10s}, {10, 1500ms}}));
    const Incast with = run_incast(gigabits * 1'000'000'000, span, true);
    const Incast without = run_incast(gigabits * 1'000'000'000, span, false);
    CAPTURE(gigabits, without.utilisation, without.fairness);
    CHECK(with.utilisation >= 0.9);
    CHECK(with.fairness >= 0.95);
    CHECK(10 * with.losses < without.losses);
}

TEST_CASE_METHOD(Marked, "Marked data is answered with one CNP, in the ConnectX format") {
    connect(a, b, {.vlan = wire::VlanId(5)});
    time_to_write(1);
    CHECK(parse_valid(frames[0]).envelope.traffic_class == 0x02);
    CHECK(right.count(Counter::np_ecn_marked_roce_packets) == 16);
    CHECK(right.count(Counter::np_cnp_sent) == 1);
    CHECK(left.count(Counter::rp_cnp_handled) == 1);
    CHECK(left.count(Counter::np_cnp_sent) == 0);

    const wire::Packet cnp = parse_valid(frames[16]);
    CHECK(cnp.datagram.size() == 60);
    CHECK(cnp.envelope.traffic_class == 0xc2);
    CHECK(cnp.envelope.ethernet.priority == 6);
    CHECK(cnp.envelope.udp_source_port == 0);
    Frame transport{0x81, 0, 0xff, 0xff, 0x40, 0, 0, static_cast<uint8_t>(a.qp.number)};
    transport.resize(12 + 16);
    CHECK(std::ranges::equal(cnp.datagram.subspan(28, 28), transport));
}

TEST_CASE_METHOD(Marked, "CNPs slow a QP down, and it recovers fully by sending or by resting") {
    connect(a, b);
    marking = false;
    const Duration unhindered = time_to_write(32);
    marking = true;
    for (int round = 0; round < 4; ++round) time_to_write(32);
    CHECK(time_to_write(32) > 100 * unhindered);
    marking = false;
    if (GENERATE(false, true)) {
        network.run_for(2s);
    } else {
        for (int round = 0; round < 500; ++round) time_to_write(32);
    }
    CHECK(time_to_write(32) <= unhindered + 2us);
    CHECK(left.count(Counter::retransmitted_pkts) == 0);
}

TEST_CASE_METHOD(Marked, "Without congestion control, or on RoCE v1, frames are not ECN-capable") {
    const bool v1 = GENERATE(false, true);
    left.tables.congestion_control = v1;
    connect(a, b, {.network = v1 ? wire::NetworkType::grh : wire::NetworkType::ipv4});
    time_to_write(1);
    CHECK(parse_valid(frames[0]).envelope.traffic_class == 0);
    if (v1) return;
    forge(a, {.opcode = wire::Opcode::cnp}, 16);
    CHECK(left.count(Counter::rp_cnp_ignored) == 1);
}

TEST_CASE_METHOD(Marked, "A rate limit holds, however low, until it is lifted") {
    marking = false;
    connect(a, b);
    const uint32_t kilobits = GENERATE(10, 100'000, 1'000'000);
    a.modify({{.rate_limit = kilobits}, IBV_QP_RATE_LIMIT});
    // A QP that has rested may send 2 ms' worth at once.
    const std::chrono::duration<double> taken = time_to_write(60) + 2ms;
    CHECK(std::abs(a.qp.counters().sent_bytes * 8 / taken.count() / (kilobits * 1e3) - 1) < 0.01);
    CHECK(left.count(Counter::retransmitted_pkts) == 0);
    a.modify({{.rate_limit = 0}, IBV_QP_RATE_LIMIT});
    CHECK(time_to_write(60) < 100us);
}

}  // namespace uroce::test
