// ARP, neighbour discovery and group membership in virtual time. dts checks their bytes with scapy.
#include <algorithm>
#include <random>

#include "addressing/datagram.hpp"
#include "addressing/ip.hpp"
#include "addressing/station.hpp"
#include "support/catch.hpp"

namespace uroce::test {
namespace {

using namespace addressing;
using namespace std::chrono_literals;

struct Family {
    const char* ours;
    const char* theirs;
    uint8_t prefix_length;

    Settings host(const char* own, unsigned number, uint32_t vlan = 100) const {
        return {.mac = mac(number), .addresses = {address(own, prefix_length, vlan)}};
    }
};
constexpr Family kIpv4{"192.0.2.1", "192.0.2.2", 24};
constexpr Family kIpv6{"2001:db8::1", "2001:db8::2", 64};

bool is_to_all(const Frame& frame) { return frame[0] & 1; }

void exchange(Station& asking, Station& answering) {
    asking.send_to(answering);
    answering.send_to(asking);
}

struct Answer {
    Answer(Station& station, const Path& path) {
        station.stack.when_resolved(path, [this](bool reachable) { calls.push_back(reachable); });
    }
    std::vector<bool> calls;
};

TEST_CASE("a waiter that holds its own path ends with the stack") {
    std::weak_ptr<const NextHop> hop;
    {
        Station a(kIpv4.host(kIpv4.ours, 1));
        const Path path = a.path(1, kIpv4.theirs);
        hop = path.next_hop;
        a.stack.when_resolved(path, [path](bool /*reachable*/) {});
    }
    CHECK(hop.expired());
}

TEST_CASE("a neighbour is asked once for all paths, and learns the asker") {
    const Family family = GENERATE(kIpv4, kIpv6);
    Station a(family.host(family.ours, 1)), b(family.host(family.theirs, 2));
    const Path first = a.path(1, family.theirs), second = a.path(1, family.theirs);
    const Answer answer(a, first);
    CHECK(a.sent.size() == 1);
    CHECK(target_of(first) == "none");
    CHECK(answer.calls.empty());

    exchange(a, b);
    CHECK(answer.calls == std::vector{true});
    CHECK(target_of(second) == mac(2).to_string());
    CHECK(target_of(b.path(1, family.ours)) == mac(1).to_string());
    CHECK(b.sent.empty());
}

TEST_CASE("a host on another VLAN neither answers nor is believed") {
    const Family family = GENERATE(kIpv4, kIpv6);
    Station a(family.host(family.ours, 1)), b(family.host(family.theirs, 2, 200));
    const Path path = a.path(1, family.theirs);
    a.send_to(b);
    CHECK(b.sent.empty());
    b.stack.announce(b.now);
    b.send_to(a);
    CHECK(target_of(path) == "none");
}

TEST_CASE("a silent neighbour fails after three seconds, and is found when it comes") {
    const Family family = GENERATE(kIpv4, kIpv6);
    Station a(family.host(family.ours, 1)), b(family.host(family.theirs, 2));
    const Path path = a.path(1, family.theirs);
    const Answer answer(a, path);
    a.wait(2999ms);
    CHECK(a.take().size() == 6);
    CHECK(answer.calls.empty());
    a.wait(1ms);
    CHECK(answer.calls == std::vector{false});

    a.wait(60s);
    a.take();
    a.wait(60s);
    CHECK(a.sent.size() == 12);
    exchange(a, b);
    CHECK(target_of(path) == mac(2).to_string());
    CHECK(answer.calls.size() == 1);
}

TEST_CASE("a known neighbour ages") {
    const Family family = GENERATE(kIpv4, kIpv6);
    Station a(family.host(family.ours, 1)), b(family.host(family.theirs, 2));
    std::optional<Path> path = a.path(1, family.theirs);
    exchange(a, b);
    a.wait(29s);
    CHECK(a.sent.empty());

    SECTION("it is asked in private first, and stays in use meanwhile") {
        a.wait(1s);
        REQUIRE(a.sent.size() == 1);
        CHECK_FALSE(is_to_all(a.sent[0]));
        CHECK(target_of(*path) == mac(2).to_string());
        exchange(a, b);
        a.wait(29s);
        CHECK(a.sent.empty());
    }
    SECTION("its replacement is found") {
        Station replacement(family.host(family.theirs, 3));
        a.wait(4s);
        CHECK(std::ranges::count_if(a.sent, is_to_all) == 1);
        exchange(a, replacement);
        CHECK(target_of(*path) == mac(3).to_string());
    }
    SECTION("its announcement of a new MAC is taken at once") {
        b.change([](Settings& s) { s.addresses[0].mac = mac(4); });
        b.send_to(a);
        CHECK(target_of(*path) == mac(4).to_string());
    }
    SECTION("its silence ends the path") {
        a.wait(7s);
        CHECK(target_of(*path) == "none");
    }
    SECTION("with no path left it is forgotten, and no timer runs") {
        path.reset();
        a.wait(30s);
        CHECK(a.stack.next_deadline() == kNever);
    }
}

TEST_CASE("the kernel answers for its own addresses") {
    const Family family = GENERATE(kIpv4, kIpv6);
    Settings shared = family.host(family.theirs, 2);
    shared.interface_index = shared.addresses[0].interface_index = 5;
    Station a(family.host(family.ours, 1)), b(shared);
    a.path(1, family.theirs);
    a.send_to(b);
    CHECK(b.sent.empty());
}

// What each frame tells routers: the message's type, and for a report its first record's.
std::vector<std::pair<int, int>> reports(const std::vector<Frame>& frames) {
    std::vector<std::pair<int, int>> found;
    for (const Frame& frame : frames) {
        wire::Ethernet ethernet;
        wire::EtherType type{};
        const size_t size = wire::parse_ethernet(frame, ethernet, type);
        const wire::Bytes message =
            parse_datagram(ethernet, type, wire::Bytes(frame).subspan(size)).value().message;
        found.emplace_back(message[0], message.size() > 8 ? message[8] : 0);
    }
    return found;
}

Frame igmp_query(size_t size) {
    std::vector<uint8_t> message{0x11, 100};
    message.resize(size);
    Frame frame;
    const GidTable none;
    send_datagram({none, [&](wire::Bytes bytes) { frame.assign(bytes.begin(), bytes.end()); }},
                  {.ethernet = {group_mac(kAllHosts), mac(9), wire::VlanId(100)},
                   .source = ip("192.0.2.254"),
                   .destination = kAllHosts,
                   .protocol = Protocol::igmp,
                   .hop_limit = 1,
                   .message = message});
    return frame;
}

TEST_CASE("a group is reported twice at its first join and at its last leave") {
    using Reports = std::vector<std::pair<int, int>>;
    const std::pair joined{0x22, 4}, left{0x22, 3}, member{0x22, 2};
    Station station(kIpv4.host(kIpv4.ours, 1));
    const wire::Gid group = ip("239.1.2.3");
    const auto is_accepted = [&] {
        return std::ranges::count(station.stack.macs(), group_mac(group)) == 1;
    };
    const auto reports_soon = [&] {
        station.wait(5s);
        return reports(station.take());
    };
    station.stack.join(group, station.now);
    station.stack.join(group, station.now);
    CHECK(reports_soon() == Reports{joined, joined});
    station.stack.leave(group, station.now);
    CHECK(is_accepted());

    SECTION("with an IGMPv3 querier") {
        CHECK(station.stack.receive(igmp_query(12), station.now));
        CHECK(reports_soon() == Reports{member});
        station.stack.leave(group, station.now);
        CHECK(reports_soon() == Reports{left, left});
    }
    SECTION("with an IGMPv2 querier") {
        CHECK(station.stack.receive(igmp_query(8), station.now));
        CHECK(reports_soon() == Reports{{0x16, 0}});
        station.stack.leave(group, station.now);
        CHECK(reports_soon() == Reports{{0x17, 0}, {0x17, 0}});
    }
    CHECK_FALSE(is_accepted());
    CHECK(error_of([&] { station.stack.leave(group, station.now); }) == EINVAL);
    CHECK(error_of([&] { station.stack.join(ip("192.0.2.9"), station.now); }) == EINVAL);
}

TEST_CASE("damaged frames get one answer at most, and leave the stack working") {
    const Family family = GENERATE(kIpv4, kIpv6);
    Station a(family.host(family.ours, 1)), b(family.host(family.theirs, 2));
    const Path path = a.path(1, family.theirs);
    a.stack.announce(a.now);
    a.sent.push_back(igmp_query(12));
    std::mt19937 random(1);
    size_t most_answers = 0;
    for (int round = 0; round < 20'000; ++round) {
        Frame frame = a.sent[random() % a.sent.size()];
        frame[random() % frame.size()] = random();
        if (random() % 4 == 0)
            frame = Frame(frame.begin(), frame.begin() + random() % frame.size());
        b.stack.receive(frame, b.now);
        most_answers = std::max(most_answers, b.take().size());
    }
    CHECK(most_answers == 1);
    exchange(a, b);
    CHECK(target_of(path) == mac(2).to_string());
}

}  // namespace
}  // namespace uroce::test
