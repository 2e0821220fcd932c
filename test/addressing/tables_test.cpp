// GID tables, the receive filter and routes.
#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <random>

#include "addressing/station.hpp"
#include "support/catch.hpp"

namespace uroce::test {
namespace {

using namespace addressing;
using wire::NetworkType;
using wire::RoceType;
using wire::VlanId;

Address numbered(unsigned number, uint32_t vlan = 0) {
    return address(fmt::format("10.{}.{}.1", number / 256, number % 256), 24, vlan);
}

wire::Envelope frame_for(const GidEntry& entry) {
    return {.ethernet = {entry.mac, mac(0x999), entry.vlan},
            .network = entry.network(),
            .source = ip(entry.address.is_ipv4() ? "203.0.113.9" : "2001:db8:9::9"),
            .destination = entry.address};
}

TEST_CASE("GIDs follow the link-local one, and with both versions v1 comes first") {
    const Station station({.mac = *wire::Mac::parse("00:50:56:a7:7d:03"),
                           .roce = {RoceType::v2, RoceType::v1},
                           .addresses = {address("192.0.2.1", 24)}});
    const auto& gids = station.stack.gids();
    REQUIRE(gids.size() == 4);
    CHECK(gids[0].address == ip("fe80::250:56ff:fea7:7d03"));
    CHECK(gids[0].network() == NetworkType::grh);
    CHECK(gids[1].network() == NetworkType::ipv6);
    CHECK(gids[2].address == ip("::ffff:192.0.2.1"));
    CHECK(gids[2].network() == NetworkType::grh);
    CHECK(gids[3].network() == NetworkType::ipv4);
    CHECK(station.stack.find_local(ip("192.0.2.1")) == 3);
}

TEST_CASE("a GID keeps its index while others come and go") {
    Station station({.mac = mac(1), .addresses = {numbered(1), numbered(2), numbered(3)}});
    CHECK(station.change([](Settings& s) { s.addresses.erase(s.addresses.begin()); }));
    CHECK(error_of([&] { station.stack.gid(1); }) == ENODATA);
    CHECK(error_of([&] { station.stack.gid(255); }) == ENODATA);
    CHECK(error_of([&] { station.stack.gid(256); }) == EINVAL);
    CHECK(station.stack.gid(3).address == numbered(3).ip);

    CHECK(station.change([](Settings& s) { s.addresses.push_back(numbered(4)); }));
    CHECK(station.stack.gid(1).address == numbered(4).ip);
    CHECK_FALSE(station.change([](Settings& s) { s.mtu = 1500; }));
}

TEST_CASE("a full table refuses the next address, changes nothing, and frees what is deleted") {
    struct Case {
        const char* table;
        unsigned room;
        Address (*make)(unsigned);
    };
    const Case c = GENERATE(Case{"GID", 255, [](unsigned n) { return numbered(n); }},
                            Case{"VLAN", 128, [](unsigned n) { return numbered(n, n + 1); }},
                            Case{"source MAC", 128, [](unsigned n) {
                                     Address own = numbered(n);
                                     own.mac = mac(0x100 + n);
                                     return own;
                                 }});
    Settings full{.mac = mac(1)};
    for (unsigned n = 0; n < c.room; ++n) full.addresses.push_back(c.make(n));
    Station station(full);
    const auto add = [&](Settings& s) { s.addresses.push_back(c.make(c.room)); };

    CHECK_THROWS_WITH(station.change(add),
                      Catch::Matchers::StartsWith(fmt::format("the {} table is full", c.table)));
    CHECK(error_of([&] { station.change(add); }) == ENOSPC);
    CHECK(station.stack.settings() == full);
    for (const GidEntry& entry : station.stack.gids())
        CHECK(station.stack.filter()->match(frame_for(entry)).gid_index == entry.index);

    station.change([](Settings& s) { s.addresses.erase(s.addresses.begin() + 7); });
    CHECK(station.change(add));
    CHECK(station.stack.gid(8).address == c.make(c.room).ip);
}

TEST_CASE("after any changes, table indices name one value each and every GID receives") {
    std::mt19937 random(GENERATE(1, 2, 3));
    Station station({.mac = mac(1), .roce = {RoceType::v1, RoceType::v2}});
    for (int step = 0; step < 300; ++step) {
        Address pick = numbered(random() % 12, random() % 5);
        if (random() % 2) pick.mac = mac(0x100 + random() % 6);
        station.change([&](Settings& s) {
            const auto same = [&](const Address& a) {
                return a.ip == pick.ip && a.vlan == pick.vlan;
            };
            if (std::erase_if(s.addresses, same) == 0) s.addresses.push_back(pick);
        });

        std::map<uint8_t, VlanId> vlans;
        std::map<uint8_t, wire::Mac> macs;
        REQUIRE(station.stack.gids().size() == 2 * (station.stack.settings().addresses.size() + 1));
        REQUIRE(std::ranges::all_of(station.stack.gids(), [&](const GidEntry& entry) {
            const Match match = station.stack.filter()->match(frame_for(entry));
            return match && match.gid_index == entry.index &&
                   vlans.emplace(entry.vlan_index, entry.vlan).first->second == entry.vlan &&
                   macs.emplace(entry.mac_index, entry.mac).first->second == entry.mac;
        }));
    }
}

TEST_CASE("settings that cannot work are refused") {
    Station station({.mac = mac(1), .addresses = {numbered(1)}});
    const auto adding = [&](const Address& added) {
        return error_of(
            [&] { station.change([&](Settings& s) { s.addresses.push_back(added); }); });
    };
    CHECK(adding(numbered(1)) == EEXIST);
    CHECK(adding(address("224.0.0.5", 24)) == EINVAL);
    CHECK(adding(address("192.0.2.1", 33)) == EINVAL);
    CHECK(adding(numbered(2, 4095)) == EINVAL);
    CHECK(adding({.ip = ip("192.0.2.1"), .mac = wire::kBroadcastMac}) == EINVAL);
    CHECK(adding({.ip = ip("192.0.2.1"), .gateway = ip("2001:db8::1")}) == EINVAL);
    CHECK(adding(numbered(1, 100)) == 0);
}

TEST_CASE("the filter matches address, VLAN, MAC and type together, and says which was wrong") {
    Address second = address("192.0.2.1", 24, 200);
    second.mac = mac(2);
    const Station station({.mac = mac(1), .addresses = {address("192.0.2.1", 24, 100), second}});
    const auto filter = station.stack.filter();
    wire::Envelope frame = frame_for(station.stack.gid(2));
    CHECK(filter->match(frame).gid_index == 2);

    Verdict expected{};
    const auto when = [&](Verdict verdict) { expected = verdict; };
    SECTION("a stranger's MAC") { frame.ethernet.destination = mac(9), when(Verdict::other_mac); }
    SECTION("another GID's MAC") { frame.ethernet.destination = mac(1), when(Verdict::other_mac); }
    SECTION("an unknown VLAN") { frame.ethernet.vlan = VlanId(300), when(Verdict::other_vlan); }
    SECTION("no tag") { frame.ethernet.vlan = {}, when(Verdict::other_vlan); }
    SECTION("another address") { frame.destination = ip("192.0.2.7"), when(Verdict::unknown_gid); }
    SECTION("RoCE v1") { frame.network = NetworkType::grh, when(Verdict::other_roce_type); }
    SECTION("a group under a unicast MAC") {
        frame.destination = ip("239.129.2.3"), when(Verdict::other_mac);
    }
    SECTION("a group, answered from the GID of its VLAN") {
        frame.destination = ip("239.129.2.3");
        frame.ethernet.destination = *wire::Mac::parse("01:00:5e:01:02:03");
        CHECK(filter->match(frame).gid_index == 2);
    }
    CHECK(filter->match(frame).verdict == expected);
}

TEST_CASE("a path takes its tag and source MAC from the GID, and its priority from the SL") {
    Address own = address("2001:db8::1", 64, 100);
    own.mac = mac(7);
    Station station({.mac = mac(1), .addresses = {own}});
    const wire::Envelope sent = station.stack
                                    .resolve({.gid_index = 1,
                                              .destination = ip("2001:db8::2"),
                                              .flow_label = 0x5ba59,
                                              .hop_limit = 9,
                                              .traffic_class = 0x68,
                                              .sl = 13},
                                             {})
                                    .envelope;
    CHECK(sent.ethernet.source == mac(7));
    CHECK(sent.ethernet.vlan == VlanId(100));
    CHECK(sent.ethernet.priority == 5);
    CHECK(sent.network == NetworkType::ipv6);
    CHECK(sent.hop_limit == 9);
    CHECK(sent.traffic_class == 0x68);
    CHECK(sent.udp_source_port == 0xfa4f);
    CHECK(station.path(1, "2001:db8::2").envelope.hop_limit == 64);
    CHECK(station.path(1, "ff0e::1").envelope.hop_limit == 1);
    CHECK(error_of([&] { station.path(1, "192.0.2.2"); }) == EINVAL);
    CHECK(error_of([&] { station.path(1, "::"); }) == EINVAL);
}

TEST_CASE("the longest prefix wins, then the metric, and no route leaves its VLAN") {
    Address routed = address("192.0.2.1", 24);
    routed.gateway = ip("192.0.2.254");
    Settings settings{
        .mac = mac(1),
        .addresses = {routed, address("198.51.100.1", 24, 100)},
        .routes = {{ip("10.0.0.0"), 8, {}, ip("192.0.2.8"), 20},
                   {ip("10.0.0.0"), 8, {}, ip("192.0.2.9"), 10},
                   {ip("10.16.0.0"), 12, {}, ip("192.0.2.12")},
                   {ip("172.16.0.0"), 16, VlanId(100), ip("198.51.100.16")}},
        .neighbors = {{ip("198.51.100.16"), mac(99)}, {ip("198.51.100.16"), mac(16), VlanId(100)}}};
    for (const unsigned host : {5, 8, 9, 12, 254})
        settings.neighbors.push_back({ip(fmt::format("192.0.2.{}", host)), mac(host)});
    Station station(settings);

    CHECK(target_of(station.path(1, "192.0.2.5")) == mac(5).to_string());
    CHECK(target_of(station.path(1, "10.32.0.1")) == mac(9).to_string());
    CHECK(target_of(station.path(1, "10.31.0.1")) == mac(12).to_string());
    CHECK(target_of(station.path(1, "172.16.0.1")) == mac(254).to_string());
    CHECK(target_of(station.path(2, "172.16.0.1")) == mac(16).to_string());
    CHECK(error_of([&] { station.path(2, "10.32.0.1"); }) == ENETUNREACH);
    CHECK(station.sent.empty());

    CHECK(station.stack.find_source(ip("172.16.0.1")) == 2);
    CHECK(station.stack.find_source(ip("203.0.113.1")) == 1);
    CHECK(station.stack.find_source(ip("fe80::9")) == 0);
    CHECK_FALSE(station.stack.find_source(ip("203.0.113.1"), VlanId(100)));
    CHECK_FALSE(station.stack.find_source(ip("2001:db8::9")));
}

TEST_CASE("some destinations need no neighbour") {
    Station station(
        {.mac = mac(1), .roce = {RoceType::v1, RoceType::v2}, .addresses = {numbered(1)}});
    CHECK(target_of(station.path(0, "fe80::250:56ff:fea7:7d03")) == "00:50:56:a7:7d:03");
    CHECK(target_of(station.path(3, "239.129.2.3")) == "01:00:5e:01:02:03");
    CHECK(target_of(station.path(1, "ff0e::8102:304")) == "33:33:81:02:03:04");
    CHECK(station.path(3, "10.0.1.1").next_hop->target ==
          (mac(1).to_integer() | NextHop::kLoopback));
    CHECK(station.sent.empty());
}

TEST_CASE("a path stops when its GID is deleted, even if another takes the index") {
    Station station(
        {.mac = mac(1), .addresses = {numbered(1)}, .neighbors = {{ip("10.0.1.2"), mac(2)}}});
    const Path path = station.path(1, "10.0.1.2");
    station.change([](Settings& s) { s.addresses = {address("10.0.1.7", 24)}; });
    CHECK(path.next_hop->target == 0);
    station.change([](Settings& s) { s.addresses.push_back(numbered(1)); });
    CHECK(target_of(path) == mac(2).to_string());
}

}  // namespace
}  // namespace uroce::test
