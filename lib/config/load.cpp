#include <fcntl.h>

#include <set>

#include "abi/limits.hpp"
#include "addressing/gid_table.hpp"
#include "addressing/ip.hpp"
#include "base/fd.hpp"
#include "config/config.hpp"
#include "config/nesting.hpp"
#include "config/table.hpp"
#include "config/values.hpp"

namespace uroce::config {
namespace {

constexpr size_t kMaxFileSize = 4 << 20;
constexpr uint32_t kLowestMtu = 352;  // RoCE's smallest payload, 256 bytes, and its headers
constexpr uint32_t kHighestMtu = 16128;

const Section kTop{"the top of the file", {"idle", "group", "seed", "faults", "switch", "device"}};
const Section kSwitch{"[switch]", {"rate", "queue"}};
const Section kDevice{
    "[[device]]",
    {"name", "port", "interface", "mac", "mtu", "roce", "vendor_id", "part_id", "accept_bad_icrc",
     "soft_roce_flush_icrc", "congestion_control", "address", "neighbor"}};
const Section kAddress{"[[device.address]]", {"ip", "vlan", "mac", "gateway"}};
const Section kNeighbor{"[[device.neighbor]]", {"ip", "mac", "vlan"}};

Table open(const Value& value, const Section& section) {
    return {value, section, {&kTop, &kSwitch, &kDevice, &kAddress, &kNeighbor}};
}

// Things of which there can be only one.
class Claims {
public:
    void add(const std::string& thing, const Value& place) {
        if (const auto [first, added] = lines_.try_emplace(thing, place.line()); !added)
            place.fail(fmt::format("{} is already on line {}; change or remove one of them", thing,
                                   first->second));
    }

private:
    std::map<std::string, uint32_t> lines_;
};

wire::VlanId read_vlan(const Value& value) { return value.convert(to_vlan, value.integer()); }

addressing::Address read_address(const Value& value, Claims& network) {
    const Table table = open(value, kAddress);
    const Value ip = table.require("ip", "192.0.2.1/24");
    addressing::Address address = ip.parse(parse_address);
    if (const auto vlan = table.find("vlan")) address.vlan = read_vlan(*vlan);
    if (const auto mac = table.find("mac")) address.mac = mac->parse(parse_mac);
    if (const auto gateway = table.find("gateway"))
        address.gateway = gateway->parse(parse_gateway, address);
    network.add("address " + addressing::describe(address.ip, address.vlan), ip);
    return address;
}

addressing::StaticNeighbor read_neighbor(const Value& value, Claims& device) {
    const Table table = open(value, kNeighbor);
    const Value ip = table.require("ip", "192.0.2.9");
    addressing::StaticNeighbor neighbor{
        .ip = ip.parse(parse_ip),
        .mac = table.require("mac", "02:00:00:00:00:09").parse(parse_mac)};
    if (const auto vlan = table.find("vlan")) neighbor.vlan = read_vlan(*vlan);
    device.add(
        "neighbor " + addressing::describe(neighbor.ip, neighbor.vlan.value_or(wire::VlanId())),
        ip);
    return neighbor;
}

std::vector<wire::RoceType> read_roce(const Value& value) {
    std::set<wire::RoceType> types;
    for (const Value& type : value.list())
        if (!types.insert(static_cast<wire::RoceType>(type.choice({"v1", "v2"}))).second)
            type.fail(fmt::format("roce lists {} twice; remove one", quote(type.text())));
    if (types.empty()) value.fail(R"(roce is empty; list "v1", "v2" or both)");
    return {types.begin(), types.end()};
}

void read_attachment(const Table& table, Device& device, Claims& daemon) {
    if (const auto port = table.find("port")) {
        device.port = port->parse(parse_port);
        daemon.add("port " + quote(without_arguments(device.port)), *port);
    }
    if (const auto interface = table.find("interface")) {
        if (!device.port.empty())
            interface->fail("a device has a port or an interface, not both; remove one");
        device.interface = interface->parse(parse_interface_name);
        daemon.add("interface " + quote(device.interface), *interface);
    }
}

void check_room(const Device& device, const Value& last_address) {
    std::set<wire::VlanId> vlans;
    std::set<wire::Mac> macs;
    for (const addressing::Address& address : device.addresses) {
        if (address.vlan.tagged()) vlans.insert(address.vlan);
        if (address.mac && address.mac != device.mac) macs.insert(*address.mac);
    }
    const auto require = [&](size_t count, size_t most, std::string_view things) {
        if (count > most)
            last_address.fail(fmt::format(
                "this device has room for {} {}; move the rest to another device", most, things));
    };
    require(device.addresses.size(), abi::kMaxGids / device.roce.size() - 1, "addresses");
    require(vlans.size(), addressing::kMaxVlans, "VLANs");
    require(macs.size(), addressing::kMaxSourceMacs, "source MACs");
}

Device read_device(const Value& value, size_t index, Claims& daemon) {
    const Table table = open(value, kDevice);
    const auto name = table.find("name");
    Device device{.name = name ? name->parse(parse_device_name) : fmt::format("uroce{}", index)};
    daemon.add("device " + quote(device.name), name.value_or(value));
    read_attachment(table, device, daemon);
    const toml::source_region source =
        table.find("port").value_or(table.find("interface").value_or(value)).node().source();
    device.place = fmt::format("{}:{}: ", source.path ? *source.path : "", source.begin.line);

    // The devices on the switch share one network.
    Claims own;
    Claims& network = device.on_switch() ? daemon : own;
    if (const auto mac = table.find("mac")) {
        device.mac = mac->parse(parse_mac);
        // The GUID comes from the MAC, and must differ even between networks.
        daemon.add("device MAC " + device.mac->to_string(), *mac);
    }
    if (const auto mtu = table.find("mtu")) device.mtu = mtu->integer(kLowestMtu, kHighestMtu);
    if (const auto roce = table.find("roce")) device.roce = read_roce(*roce);
    if (const auto id = table.find("vendor_id")) device.vendor_id = id->integer(0, 0xffffff);
    if (const auto id = table.find("part_id")) device.part_id = id->integer(0, 0xffff);
    if (const auto accept = table.find("accept_bad_icrc")) device.accept_bad_icrc = accept->flag();
    if (const auto mimic = table.find("soft_roce_flush_icrc"))
        device.soft_roce_flush_icrc = mimic->flag();
    if (const auto control = table.find("congestion_control"))
        device.congestion_control = control->flag();

    for (const Value& address : table.list("address")) {
        device.addresses.push_back(read_address(address, network));
        check_room(device, address);
    }
    for (const Value& neighbor : table.list("neighbor"))
        device.neighbors.push_back(read_neighbor(neighbor, own));
    return device;
}

Switch read_switch(const Value& value) {
    const Table table = open(value, kSwitch);
    Switch fabric;
    fabric.bits_per_second = table.require("rate", "10 Gb/s").parse(parse_quantity, kRateStep);
    if (const auto queue = table.find("queue"))
        fabric.queue_bytes = queue->parse(parse_quantity, kSizeStep);
    return fabric;
}

Config read_config(const toml::table& document) {
    const Table table = open({"", document}, kTop);
    Config config;
    if (const auto idle = table.find("idle"))
        config.idle = static_cast<Idle>(idle->choice({"sleep", "poll"}));
    if (const auto group = table.find("group")) config.group = group->text();
    if (const auto seed = table.find("seed")) config.seed = seed->integer();
    for (const Value& rule : table.list("faults"))
        config.faults.push_back(rule.parse(fault::parse_rule));
    if (const auto fabric = table.find("switch")) config.fabric = read_switch(*fabric);

    std::vector<Device> devices;
    Claims claims;
    for (const Value& device : table.list("device")) {
        if (devices.size() == abi::kMaxDevices)
            device.fail(fmt::format("a daemon has at most {} devices; move the rest to another",
                                    abi::kMaxDevices));
        devices.push_back(read_device(device, devices.size(), claims));
    }
    if (!devices.empty()) config.devices = std::move(devices);
    return config;
}

}  // namespace

Config parse(std::string_view text, const std::string& file_name) {
    check_nesting(text, file_name);
    try {
        return read_config(toml::parse(text, std::string_view(file_name)));
    } catch (const toml::parse_error& error) {
        fail(EINVAL, "{}:{}: {}; the file must be TOML in UTF-8, with text values in \"quotes\"",
             file_name, error.source().begin.line, error.description());
    }
}

std::string read_file(const std::string& path) {
    const std::string action = "read " + path;
    const Fd file(check(::open(path.c_str(), O_RDONLY | O_CLOEXEC), action));
    std::string text;
    char block[4096];
    while (const ssize_t size = check(::read(file.get(), block, sizeof block), action)) {
        text.append(block, size);
        if (text.size() > kMaxFileSize)
            fail(EFBIG, "{} is over {} MiB; is it a configuration file?", path, kMaxFileSize >> 20);
    }
    return text;
}

}  // namespace uroce::config
