#include "config/values.hpp"

#include <fmt/format.h>
#include <infiniband/verbs.h>
#include <net/if.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <optional>
#include <set>

#include "addressing/ip.hpp"
#include "base/error.hpp"

namespace uroce::config {
namespace {

std::optional<std::string> pci_address(std::string_view text) {
    const std::string full = (std::ranges::count(text, ':') == 1 ? "0:" : "") + std::string(text);
    unsigned domain = 0, bus = 0, slot = 0, function = 0;
    char extra = 0;
    if (std::sscanf(full.c_str(), "%8x:%2x:%2x.%1x%c", &domain, &bus, &slot, &function, &extra) !=
        4)
        return std::nullopt;
    return fmt::format("{:04x}:{:02x}:{:02x}.{:x}", domain, bus, slot, function);
}

}  // namespace

std::string parse_device_name(std::string_view text) {
    text = trim(text);
    const auto allowed = [](unsigned char c) {
        return std::isalnum(c) || c == '_' || c == '-' || c == '.';
    };
    if (text.empty() || text.size() >= IBV_SYSFS_NAME_MAX || text[0] == '.' ||
        !std::ranges::all_of(text, allowed))
        fail(EINVAL, "{} is not a device name; use 1 to {} letters, digits, '_' or '-'",
             quote(text), IBV_SYSFS_NAME_MAX - 1);
    return std::string(text);
}

std::string parse_interface_name(std::string_view text) {
    text = trim(text);
    const auto allowed = [](unsigned char c) { return std::isgraph(c) && c != '/' && c != ':'; };
    if (text.empty() || text.size() >= IFNAMSIZ || !std::ranges::all_of(text, allowed))
        fail(EINVAL, "{} is not an interface name; `ip link` lists them", quote(text));
    return std::string(text);
}

std::string_view without_arguments(std::string_view port) { return port.substr(0, port.find(',')); }

std::string parse_port(std::string_view text) {
    text = trim(text);
    const std::string_view name = without_arguments(text);
    if (auto address = pci_address(name)) return address->append(text.substr(name.size()));
    const auto allowed = [](unsigned char c) { return std::isgraph(c) != 0; };
    if (name.empty() || !std::ranges::all_of(name, allowed) || printable(text) != text)
        fail(EINVAL, R"({} is not a DPDK port; write it like "net_memif0" or "0000:3b:00.0")",
             quote(text));
    return std::string(text);
}

bool is_pci_port(std::string_view port) { return pci_address(without_arguments(port)).has_value(); }

wire::Mac parse_mac(std::string_view text) {
    const auto mac = wire::Mac::parse(trim(text));
    if (!mac)
        fail(EINVAL, R"({} is not a MAC address; write it like "02:00:00:00:00:01")", quote(text));
    if (mac->is_group() || *mac == wire::Mac{})
        fail(EINVAL, "{} is not a unicast MAC address; start it with 02", quote(text));
    return *mac;
}

wire::Gid parse_ip(std::string_view text) {
    if (text.find('/') != text.npos)
        fail(EINVAL, "{} takes no prefix length; leave out the part from '/' on", quote(text));
    const auto ip = wire::Gid::parse(trim(text));
    if (!ip || text.find('\0') != text.npos)
        fail(EINVAL, R"({} is not an IP address; write it like "192.0.2.1" or "2001:db8::1")",
             quote(text));
    if (!addressing::is_unicast(*ip))
        fail(EINVAL, "{} is not a unicast address; use the address of one host", quote(text));
    return *ip;
}

addressing::Address parse_address(std::string_view text) {
    const size_t slash = text.find('/');
    const wire::Gid ip = parse_ip(text.substr(0, slash));
    const std::string example = fmt::format("\"{}/{}\"", ip.to_string(), ip.is_ipv4() ? 24 : 64);
    if (slash == text.npos)
        fail(EINVAL, "{} has no prefix length; write it like {}", quote(text), example);

    const std::string_view digits = trim(text.substr(slash + 1));
    const unsigned longest = ip.is_ipv4() ? 32 : 128;
    unsigned length = 0;
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), length);
    if (error != std::errc{} || end != digits.end() || length > longest)
        fail(EINVAL, "the prefix length of {} must be 0 to {}; write it like {}", quote(text),
             longest, example);
    return {.ip = ip, .prefix_length = static_cast<uint8_t>(length)};
}

wire::Gid parse_gateway(std::string_view text, const addressing::Address& address) {
    const wire::Gid gateway = parse_ip(text);
    if (gateway.is_ipv4() != address.ip.is_ipv4())
        fail(EINVAL, "gateway {} cannot serve {}; use an IPv{} gateway", gateway.to_string(),
             address.ip.to_string(), address.ip.is_ipv4() ? 4 : 6);
    if (gateway == address.ip)
        fail(EINVAL, "gateway {} is the address itself; name the router, or leave it out",
             gateway.to_string());
    return gateway;
}

wire::VlanId to_vlan(int64_t id) {
    if (id < 1 || id > wire::VlanId::kHighest)
        fail(EINVAL, "VLAN id {} is not in 1 to {}; leave it out for untagged frames", id,
             wire::VlanId::kHighest);
    return wire::VlanId(id);
}

wire::VlanId parse_vlan(std::string_view text) {
    text = trim(text);
    int64_t id = 0;
    if (const auto [end, error] = std::from_chars(text.begin(), text.end(), id);
        error != std::errc() || end != text.end())
        fail(EINVAL, "{} is not a VLAN id; use a number from 1 to {}", quote(text),
             wire::VlanId::kHighest);
    return to_vlan(id);
}

uint64_t parse_quantity(std::string_view text, uint64_t step) {
    const std::string lower = lower_case(trim(text));
    double number = 0;
    const char* end = std::from_chars(lower.data(), lower.data() + lower.size(), number).ptr;
    const std::string_view unit = trim({end, lower.data() + lower.size()});
    const size_t power = unit.empty() ? 0 : std::string_view("kmgt").find(unit[0]) + 1;
    const std::set<std::string_view> bits{"", "b", "b/s", "bit", "bit/s", "bps"};
    const std::set<std::string_view> bytes{"", "b", "ib"};
    number *= std::pow(step, power);
    if (!(number >= 1 && number < 1e18) ||
        !(step == kRateStep ? bits : bytes).contains(unit.substr(power > 0)))
        fail(EINVAL, "{} is not a {}", quote(text),
             step == kRateStep ? "rate such as \"10 Gb/s\"" : "size such as \"1 MiB\"");
    return static_cast<uint64_t>(number);
}

}  // namespace uroce::config
