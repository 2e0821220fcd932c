#include "base/error.hpp"
#include "fault/injector.hpp"
#include "support/catch.hpp"

namespace uroce::fault {
namespace {

using namespace std::chrono_literals;
using Numbers = std::vector<unsigned>;

constexpr uint8_t kSendOnly = 0x04;
constexpr uint8_t kWriteOnly = 0x0a;
constexpr uint8_t kAck = 0x11;
constexpr uint8_t kUcWriteFirst = 0x26;

Error error_of(const std::function<void()>& action) {
    try {
        action();
    } catch (const Error& error) {
        return error;
    }
    return {0, "no error"};
}

// Device "left" has QP 17, connected to QP 40 of a peer.
struct Rules {
    Rules(std::initializer_list<const char*> rules, uint64_t seed = 0) {
        injector.seed(seed);
        for (const char* rule : rules) injector.add(parse_rule(rule));
        injector.note(connection);
    }

    std::optional<Hit> judge(uint8_t opcode = kSendOnly, uint32_t psn = 0,
                             Passage passage = Passage::leaving) {
        const bool leaving = passage == Passage::leaving;
        wire::Packet packet{};
        packet.envelope.ethernet.vlan = vlan;
        (leaving ? packet.envelope.destination : packet.envelope.source) = connection.peer;
        packet.headers.opcode = wire::Opcode{opcode};
        packet.headers.psn = wire::Psn(psn);
        packet.headers.destination_qp = wire::Qpn{leaving ? connection.peer_qpn : connection.qpn};
        return injector.judge(packet, "left", passage, now);
    }

    // Which of so many frames, a millisecond apart, are hit. The first is 1.
    Numbers hits_among(unsigned frames) {
        Numbers hits;
        for (unsigned number = 1; number <= frames; ++number, now += 1ms)
            if (judge()) hits.push_back(number);
        return hits;
    }

    const Connection connection{
        "left", 17, *wire::Gid::parse("192.0.2.9"), 40, wire::Psn(0xfffffe), wire::Psn(500)};
    Injector injector;
    wire::VlanId vlan;
    Time now;
};

}  // namespace

TEST_CASE("A rule's values are read in any case, base and spacing") {
    const Rule rule =
        parse_rule(" Delay, RATE=2.5% ,nth=0x10,count=3,qpn=18,psn=0,vlan=100,device=a,time=1.5ms");
    CHECK(rule.action == Action::delay);
    CHECK(rule.rate == 0.025);
    CHECK(rule.nth == 16);
    CHECK(rule.count == 3);
    CHECK(rule.qpn == 18);
    CHECK(rule.psn == 0);
    CHECK(rule.vlan == wire::VlanId(100));
    CHECK(rule.device == "a");
    CHECK(rule.effect_time() == 1500us);
    CHECK(parse_rule("fail,verb=IBV_REG_MR").verb == "reg_mr");
    CHECK(parse_rule("QP_ERROR,qpn=18").is_immediate());
    CHECK_FALSE(parse_rule("qp-error,qpn=18,nth=1").is_immediate());
}

TEST_CASE("A wrong rule fails with the word at fault") {
    const auto [text, complaint] = GENERATE(table<std::string, std::string>({
        {"", R"("" is not an action)"},
        {"dorp", R"("dorp" is not an action; use one of drop, )"},
        {"drop,", R"("" is not KEY=VALUE)"},
        {"drop,rate", R"("rate" is not KEY=VALUE)"},
        {"drop,chance=1", R"("chance" is not a key)"},
        {"drop,verb=reg_mr", R"("verb" is not a key)"},
        {"drop,rate=1.5", R"("1.5" is not a rate)"},
        {"drop,rate=nan", R"("nan" is not a rate)"},
        {"drop,rate=0.1x", R"("0.1x" is not a rate)"},
        {"drop,rate=1,Rate=1", R"("Rate" is given twice)"},
        {"drop,nth=0", R"("0" is not a whole number from 1)"},
        {"drop,count=-1", R"("-1" is not a whole number)"},
        {"drop,psn=16777216", R"("16777216" is not a whole number from 0 to 16777215)"},
        {"drop,vlan=4095", R"("4095" is not a whole number)"},
        {"drop,opcode=256", R"("256" is not a whole number)"},
        {"drop,opcode=nack", R"("nack" is not an opcode)"},
        {"delay,time=5", R"("5" is not a time with its unit)"},
        {"delay,time=5min", R"("min" is not a unit)"},
        {"delay,time=infs", R"("infs" is more than an hour)"},
        {"fail", "needs a verb"},
        {"fail,verb=poll_cq", R"("poll_cq" is not a verb that can fail)"},
        {"fail,verb=reg_mr,errno=EWHAT", R"("EWHAT" is not an error)"},
        {"limit", "needs a limit"},
        {"limit,max_qps=1", R"("max_qps" is not a limit)"},
        {"limit,max_sge=1000", R"("1000" is not a whole number from 0 to)"},
        {"qp-error", "needs a QP or a frame"},
        {"\033[2J", R"("\x1b[2J" is not an action)"},
    }));
    const Error error = error_of([&text = text] { parse_rule(text); });
    CHECK(error.code() == EINVAL);
    CAPTURE(error.what(), complaint);
    CHECK(std::string_view(error.what()).contains(complaint));
}

TEST_CASE("nth, count and time choose among the frames that match") {
    const auto [rule, hits] = GENERATE(table<const char*, Numbers>({
        {"drop", {1, 2, 3, 4, 5, 6}},
        {"drop,rate=0", {}},
        {"drop,nth=3", {3}},
        {"drop,count=2", {1, 2}},
        {"drop,nth=3,count=2", {3, 4}},
        {"drop,nth=2,time=3ms", {2, 3, 4}},
        {"drop,nth=4,rate=1", {4, 5, 6}},
        {"delay,nth=2,time=3ms", {2}},
        {"flap,nth=5", {5}},
        {"flap", {}},
        {"fail,verb=post_send", {}},
        {"drop,device=right", {}},
        {"drop,qpn=17,count=1", {1}},
        {"drop,qpn=40,count=1", {1}},
        {"drop,qpn=18", {}},
    }));
    CAPTURE(rule);
    Rules rules{rule};
    CHECK(rules.hits_among(6) == hits);
}

TEST_CASE("A rate is met, and the seed alone decides which frames are hit") {
    const Numbers hits = Rules({"drop,rate=0.05"}, 7).hits_among(20000);
    CHECK(hits.size() > 900);
    CHECK(hits.size() < 1100);
    CHECK(Rules({"drop,rate=0.05"}, 7).hits_among(20000) == hits);
    CHECK(Rules({"drop,rate=0.05"}, 8).hits_among(20000) != hits);
    CHECK(Rules({"drop,rate=0.05"}, 7 + (1ULL << 32)).hits_among(20000) != hits);
}

TEST_CASE("Rules draw apart from each other, and the first that hits decides") {
    Rules rules{"drop,rate=0.1", "corrupt,rate=0.1"};
    rules.hits_among(10000);
    CHECK(rules.injector.hits_by_rule()[1].second > 750);

    Rules both{"drop,nth=2", "corrupt,nth=2", "ecn,nth=3"};
    CHECK_FALSE(both.judge());
    CHECK(both.judge()->action == Action::drop);
    CHECK(both.judge()->rule == "ecn,nth=3");
    CHECK_FALSE(both.judge());
    CHECK(both.injector.hits_by_rule()[1].second == 0);
}

TEST_CASE("An opcode is a number, or a name for every service and position") {
    Rules named{"drop,opcode=write"};
    CHECK(named.judge(kWriteOnly));
    CHECK(named.judge(kUcWriteFirst));
    CHECK_FALSE(named.judge(kSendOnly));
    for (const auto& [rule, opcode] :
         {std::pair{"drop,opcode=flush", 0x1c}, {"drop,opcode=atomic-write", 0x1d}}) {
        CHECK(Rules{rule}.judge(opcode));
        CHECK_FALSE(Rules{rule}.judge(kWriteOnly));
    }
    Rules numbered{"drop,opcode=0x0a,nth=2"};
    CHECK_FALSE(numbered.judge(kWriteOnly));
    CHECK_FALSE(numbered.judge(kUcWriteFirst));
    CHECK(numbered.judge(kWriteOnly));
}

TEST_CASE("A PSN counts from the first of its direction, across the wrap") {
    Rules requests{"drop,psn=3"};
    CHECK(requests.judge(kSendOnly, 1));
    CHECK_FALSE(requests.judge(kSendOnly, 3));
    CHECK(requests.judge(kSendOnly, 503, Passage::arriving));
    CHECK_FALSE(requests.judge(kAck, 503));
    requests.injector.forget(requests.connection);
    CHECK_FALSE(requests.judge(kSendOnly, 1));

    Rules responses{"drop,psn=3,opcode=ack"};
    CHECK(responses.judge(kAck, 503));
    CHECK(responses.judge(kAck, 1, Passage::arriving));
    CHECK_FALSE(responses.judge(kAck, 1));
}

TEST_CASE("VLAN 0 means untagged") {
    Rules rules{"drop,vlan=0", "ecn,vlan=100"};
    CHECK(rules.judge()->action == Action::drop);
    rules.vlan = wire::VlanId(100);
    CHECK(rules.judge()->action == Action::ecn);
    rules.vlan = wire::VlanId(101);
    CHECK_FALSE(rules.judge());
}

TEST_CASE("A frame between two devices meets a rule once") {
    CHECK_FALSE(Rules{"drop"}.judge(kSendOnly, 0, Passage::arriving_within));
    CHECK(Rules{"drop,device=left"}.judge(kSendOnly, 0, Passage::arriving_within));
}

TEST_CASE("The nth call of a verb fails with its error") {
    Rules rules{"fail,verb=reg_mr,nth=2", "fail,verb=create_cq,errno=eio,device=right"};
    const auto call = [&](const char* verb, const char* device) {
        return error_of([&] { rules.injector.judge_call(verb, device); }).code();
    };
    CHECK_FALSE(rules.injector.watches_frames());
    CHECK(call("reg_mr", "left") == 0);
    CHECK(call("create_cq", "left") == 0);
    CHECK(call("reg_mr", "left") == ENOMEM);
    CHECK(call("reg_mr", "left") == 0);
    CHECK(call("create_cq", "right") == EIO);
}

TEST_CASE("Limits hold for their device until the rules are cleared") {
    Rules rules{"limit,max_qp=4,max_sge=2", "limit,device=right,max_qp=1", "drop"};
    CHECK(rules.injector.limits("left").max_qp == 4);
    CHECK(rules.injector.limits("right").max_qp == 1);
    CHECK(rules.injector.limits("right").max_sge == 2);
    CHECK(rules.injector.watches_frames());
    rules.injector.clear();
    CHECK(rules.injector.limits("left").max_qp == abi::Capabilities().max_qp);
    CHECK_FALSE(rules.injector.watches_frames());
}

TEST_CASE("The number of rules is bounded") {
    Injector injector;
    const Rule rule = parse_rule("drop");
    for (size_t i = 0; i < Injector::kMaxRules; ++i) injector.add(rule);
    CHECK(error_of([&] { injector.add(rule); }).code() == ENOSPC);
}

}  // namespace uroce::fault
