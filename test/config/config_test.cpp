#include "config/config.hpp"

#include <fmt/core.h>

#include <random>
#include <span>

#include "base/error.hpp"
#include "support/catch.hpp"

namespace uroce::config {
namespace {

constexpr std::string_view kFull = R"(idle = "poll"

[[device]]
name = "left"
port = "3b:00.0,rxq=2"
mac = "02:00:00:00:00:0a"
mtu = 9000
roce = ["v2", "v1"]
vendor_id = 0x2c9
part_id = 4119

[[device.address]]
ip = "2001:db8::a/64"
vlan = 100
mac = "02:00:00:00:01:0b"
gateway = "fe80::1"

[[device.neighbor]]
ip = "192.0.2.9"
mac = "02:00:00:00:00:09"
vlan = 7

[[device]]
interface = "eth0.100"
)";

// Without the devices' places, which move with the layout of the file.
Config read(std::string_view text) {
    Config config = parse(text, "a.toml");
    for (Device& device : config.devices) device.place.clear();
    return config;
}

std::string error_of(std::string_view text) {
    try {
        read(text);
        return "accepted";
    } catch (const Error& error) {
        return error.what();
    }
}

std::string replaced(std::string_view original, std::string_view from, std::string_view to) {
    std::string text(original);
    for (size_t at = 0; (at = text.find(from, at)) != text.npos; at += to.size())
        text.replace(at, from.size(), to);
    return text;
}

wire::Gid ip(std::string_view text) { return wire::Gid::parse(text).value(); }

TEST_CASE("every key is read") {
    const Device left{
        .name = "left",
        .port = "0000:3b:00.0,rxq=2",
        .mac = wire::Mac{{2, 0, 0, 0, 0, 10}},
        .mtu = 9000,
        .roce = {wire::RoceType::v1, wire::RoceType::v2},
        .addresses = {{ip("2001:db8::a"), 64, wire::VlanId(100), wire::Mac{{2, 0, 0, 0, 1, 11}},
                       ip("fe80::1")}},
        .neighbors = {{ip("192.0.2.9"), {{2, 0, 0, 0, 0, 9}}, wire::VlanId(7)}},
        .vendor_id = 0x2c9,
        .part_id = 4119,
    };
    CHECK(read(kFull) == Config{.idle = Idle::poll,
                                .devices = {left, {.name = "uroce1", .interface = "eth0.100"}}});
    CHECK(parse(kFull, "a.toml").devices[0].place == "a.toml:5: ");
}

TEST_CASE("a file without devices gives the default device") {
    CHECK(read("") == Config{});
    CHECK(read("# nothing\nidle = 'poll'").devices.at(0).is_default);
    CHECK_FALSE(read("[[device]]").devices.at(0).is_default);
}

TEST_CASE("the way a file is saved or typed does not change its meaning") {
    const auto [from, to] = GENERATE(table<const char*, const char*>({
        {"idle", "\xef\xbb\xbfidle"},
        {"\n", "\r\n"},
        {"\n", " \t# größe\n\n  "},
        {" = ", "="},
        {"\"", "'"},
        {"device", "Device"},
        {"mac", "MAC"},
        {"poll", "Poll"},
        {"v1", "V1"},
        {"db8::a", "0DB8:0:0:0:0:0:000A"},
        {"02:00:00:00:00:0a", "02-00-00-00-00-0A"},
        {"3b:00.0", "0000:3B:00.0"},
        {"\"left\"", "\" left \""},
        {"/64", " / 64"},
        {"[[device.address]]", "[device.address]"},
    }));
    CAPTURE(from, to);
    CHECK(read(replaced(kFull, from, to)) == read(kFull));
}

TEST_CASE("an error names the file, the line and the fix") {
    struct Case {
        const char* from;
        const char* to;
        int line;
        const char* words;
    };
    const Case c = GENERATE(values<Case>({
        {"\"poll\"", "poll", 1, "text values in \"quotes\""},
        {"poll", "busy", 1, R"(idle must be "sleep" or "poll", not "busy")"},
        {"idle", "mtu", 1, "it belongs in [[device]]"},
        {"name", "nmae", 4, "did you mean \"name\"?"},
        {"name", "colour", 4, "the keys there are name, port,"},
        {"left", "a/b", 4, "is not a device name; use"},
        {"left", "\\u001b[2J", 4, R"("\x1b[2J" is not a device name)"},
        {"left", "caf\xe9", 4, "UTF-8"},
        {"\"left\"", "7", 4, "name must be one string, in quotes"},
        {"left", "uroce1", 23, "device \"uroce1\" is already on line 4"},
        {"3b:00.0", "my port", 5, "is not a DPDK port; write it like"},
        {"00:00:0a", "00:0a", 6, "is not a MAC address; write it like"},
        {"02:00:00:00:00:0a", "01:00:00:00:00:0a", 6, "not a unicast MAC address; start it with"},
        {"9000", "\"9000\"", 7, "mtu must be a whole number, without quotes"},
        {"9000", "100", 7, "mtu is 100; it must be 352 to"},
        {"9000", "4294976296", 7, "it must be 352 to"},
        {"mtu = 9000", "mtu = 9000\nMTU = 1500", 7, "spelled another way on line 8"},
        {"mtu = 9000", "interface = 'eth1'", 7, "a port or an interface, not both"},
        {"v1", "v3", 8, R"(must be "v1" or "v2")"},
        {"v1", "v2", 8, "twice; remove one"},
        {R"("v2", "v1")", "", 8, "roce is empty"},
        {"ip = \"2001:db8::a/64\"", "", 12, "has no ip; add a line like"},
        {"/64", "", 13, "no prefix length; write it like \"2001:db8::a/64\""},
        {"/64", "/129", 13, "must be 0 to 128"},
        {"2001:db8::a", "ff02::1", 13, "not a unicast address"},
        {"2001:db8::a", "example.org", 13, "is not an IP address; write it like"},
        {"vlan = 100", "vlan = 4095", 14, "not in 1 to 4094; leave it out for untagged"},
        {"vlan = 100", "vlan = 0", 14, "not in 1 to 4094"},
        {"fe80::1", "192.0.2.254", 16, "use an IPv6 gateway"},
        {"fe80::1", "2001:db8::a", 16, "is the address itself"},
        {"device.neighbor", "device.neighbour", 18, "did you mean \"neighbor\"?"},
        {"192.0.2.9", "192.0.2.9/24", 19, "takes no prefix length"},
        {"eth0.100", "eth0:1", 24, "`ip link` lists them"},
        {"interface = \"eth0.100\"", "port = '0000:3b:00.0'", 24, "is already on line 5"},
        {"interface = \"eth0.100\"", "address = '192.0.2.1/24'", 24, "write [[device.address]]"},
    }));
    const std::string message = error_of(replaced(kFull, c.from, c.to));
    CAPTURE(c.to, message);
    CHECK(message.starts_with(fmt::format("a.toml:{}: ", c.line)));
    CHECK(message.find(c.words) != message.npos);
}

TEST_CASE("an address may repeat on another VLAN or network, but not on the switch") {
    const auto two = [](const char* second) {
        return error_of(
            fmt::format("[[device]]\naddress = {{ip = '192.0.2.1/24'}}\n[[device]]\n{}", second));
    };
    CHECK(two("address = {ip = '192.0.2.1/24', vlan = 5}") == "accepted");
    CHECK(two("port = 'net_tap0'\naddress = {ip = '192.0.2.1/24'}") == "accepted");
    CHECK_THAT(two("address = {ip = '192.0.2.1/16'}"),
               Catch::Matchers::StartsWith("a.toml:4: address 192.0.2.1 is already on line 2"));
}

TEST_CASE("the first address that the tables cannot hold is an error") {
    const auto [extra, room, words] = GENERATE(table<const char*, int, const char*>({
        {"# {}", 255, "room for 255 addresses; move the rest"},
        {"vlan = {}", 128, "128 VLANs"},
        {"mac = '02:00:00:00:01:{:02x}'", 128, "128 source MACs"},
    }));
    std::string text = "[[device]]\n";
    for (int n = 1; n <= room + 1; ++n) {
        if (n == room + 1) CHECK(error_of(text) == "accepted");
        text += fmt::format("[[device.address]]\nip = '2001:db8::{}/64'\n{}\n", n,
                            fmt::format(fmt::runtime(extra), n));
    }
    CHECK_THAT(error_of(text),
               Catch::Matchers::StartsWith(fmt::format("a.toml:{}:", 2 + 3 * room)));
    CHECK(error_of(text).find(words) != text.npos);
}

TEST_CASE("any address that is written is read back") {
    std::mt19937 random(1);
    for (int round = 0; round < 300; ++round) {
        wire::Gid gid{{0x20}};
        wire::Mac mac{{2}};
        for (uint8_t& byte : std::span(gid.bytes).subspan(1)) byte = random() % 3 ? 0 : random();
        for (uint8_t& byte : std::span(mac.bytes).subspan(1)) byte = random();
        if (random() % 2) gid = ip(fmt::format("{}.0.{}.1", 1 + random() % 223, random() % 256));
        const addressing::Address address{
            gid, static_cast<uint8_t>(random() % (gid.is_ipv4() ? 33 : 129)),
            wire::VlanId(1 + random() % 4094), mac};
        const std::string text =
            fmt::format("device.address = {{ip = '{}/{}', vlan = {}, mac = '{}'}}", gid.to_string(),
                        address.prefix_length, address.vlan.value(), mac.to_string());
        CAPTURE(text);
        REQUIRE(read(text).devices.at(0).addresses == std::vector{address});
    }
}

TEST_CASE("a damaged file is read, or fails with its place") {
    std::mt19937 random(2);
    for (int round = 0; round < 5000; ++round) {
        std::string text(kFull);
        text.replace(random() % text.size(), random() % 4, random() % 2,
                     random() % 4 ? kFull[random() % kFull.size()] : static_cast<char>(random()));
        const std::string message = error_of(text);
        CAPTURE(text, message);
        REQUIRE((message == "accepted" || message.starts_with("a.toml:")));
    }
}

TEST_CASE("deep nesting is an error, and strings and comments do not nest") {
    const auto times = [](std::string_view text, int count) {
        std::string all;
        while (count-- > 0) all += text;
        return all;
    };
    const std::string key = "a" + times(".a", 100000);
    const std::string deep =
        GENERATE_COPY(key + " = 1", "[" + key + "]", "'a'" + times(" . \"a\"", 100000) + " = 1",
                      "a = " + times("[", 100000), "a = " + times("{a = ", 100000),
                      R"(b = {c = """\""""", d = '\', e = '''#''''', )" + key + " = 1}");
    CHECK_THAT(error_of("# it's\n" + deep),
               Catch::Matchers::StartsWith("a.toml:2: this nests more than 16 deep"));
    CHECK_THAT(error_of(times("a.b.c = 1\n", 20000)), Catch::Matchers::Contains("32768 dots"));
    CHECK_THAT(error_of(times("[[a]]\n", 40000)), Catch::Matchers::Contains("32768 [[tables]]"));
    const std::string noise = times("[.", 50);
    CHECK(error_of(fmt::format("group = \"\\\"{0}\" # {0}\nfaults = []", noise)) == "accepted");
}

TEST_CASE("a rate or size is finite") {
    const char* text = GENERATE("nan", "inf", "-inf", "1e999", "1e18", "1e9 T", "1\\u0000x");
    CHECK_THAT(error_of(fmt::format("switch.rate = \"{}\"", text)),
               Catch::Matchers::Contains("is not a rate"));
    CHECK_THAT(error_of(fmt::format("switch = {{rate = '1G', queue = \"{}\"}}", text)),
               Catch::Matchers::Contains("is not a size"));
}

TEST_CASE("a file that cannot be read is named") {
    CHECK_THROWS_WITH(load("/no/such.toml"), "read /no/such.toml: No such file or directory");
    CHECK_THROWS_WITH(load("/"), "read /: Is a directory");
    CHECK_THROWS_WITH(load("/dev/zero"), Catch::Matchers::EndsWith("is it a configuration file?"));
}

}  // namespace
}  // namespace uroce::config
