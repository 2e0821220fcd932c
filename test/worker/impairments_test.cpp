// What fault rules do to the frames of a running worker.
#include "running_nic.hpp"
#include "wire/ecn.hpp"
#include "wire/icrc.hpp"

namespace uroce::worker {
namespace {

TEST_CASE_METHOD(RunningNic, "a rule drops, repeats or reorders the frame that it hits") {
    const auto [rule, expected] = GENERATE(table<std::string, Psns>({
        {"drop,nth=2", {1, 3, 4}},
        {"duplicate,nth=2", {1, 2, 2, 3, 4}},
        {"reorder,nth=2,time=1000s", {1, 3, 2, 4}},
        {"reorder,time=1000s", {2, 1, 4, 3}},
        {"reorder,nth=4", {1, 2, 3, 4}},  // with nothing to pass it, it goes when its time is up
        {"delay,nth=2,time=1000s", {1, 3, 4}},
    }));
    CAPTURE(rule);
    faults.add(fault::parse_rule(rule));
    send({1, 2, 3, 4});
    CHECK(psns_of(await_sent(expected.size())) == expected);
}

TEST_CASE_METHOD(RunningNic, "a sleeping worker wakes for a delayed frame, and no sooner") {
    faults.add(fault::parse_rule("delay,time=20ms"));
    await_sleep();
    const Time start = Clock::now();
    send({1});
    CHECK(psns_of(await_sent(1)) == Psns{1});
    CHECK(Clock::now() - start >= 20ms);
}

TEST_CASE_METHOD(RunningNic, "delayed frames cannot use up the mbufs") {
    faults.add(fault::parse_rule("delay,time=1000s"));
    send(first_psns(1500));
    CHECK(count(Counter::tx_drop_overload) == 1500 - 1024);
}

TEST_CASE_METHOD(RunningNic, "the ICRC catches every corrupted frame") {
    faults.add(fault::parse_rule("corrupt"));
    send(first_psns(300));
    size_t valid = 0;
    for (const Frame& frame : await_sent(300))
        if (wire::Packet packet; wire::parse(frame, packet) == wire::Parsed::roce)
            valid += wire::icrc_is_valid(packet);
    CHECK(valid == 0);
}

TEST_CASE_METHOD(RunningNic, "a frame that a rule marks as congested is still accepted") {
    wire::Envelope capable = inbound;
    capable.traffic_class = wire::with_ecn(0, wire::Ecn::capable_0);
    faults.add(fault::parse_rule("ecn,opcode=write"));
    port.inject({write(add_qp(0).number, 0, capable)});
    CHECK(await_sent(2).size() == 2);  // a CNP and an ACK
    CHECK(count(Counter::np_ecn_marked_roce_packets) == 1);
}

TEST_CASE_METHOD(RunningNic, "a rule that breaks a QP is left to the control plane") {
    const uint32_t qpn = add_qp(0).number;
    faults.add(fault::parse_rule("qp-error,opcode=write,nth=1"));
    port.inject({write(qpn, 5), write(qpn, 0)});
    CHECK(psns_of(await_sent(1)) == Psns{0});
    CHECK(count(Counter::rcvd_pkts) == 1);
    CHECK(notes() == std::vector{fmt::format("qp-error,opcode=write,nth=1 hit QP {}", qpn)});
}

}  // namespace
}  // namespace uroce::worker
