// Finding a running daemon, and changing its devices.
#include <algorithm>

#include "abi/commands.hpp"
#include "abi/socket.hpp"
#include "base/error.hpp"
#include "base/text.hpp"
#include "commands.hpp"
#include "config/values.hpp"
#include "environment.hpp"
#include "fault/rule.hpp"

namespace uroce::cli {
namespace {

template <class Command>
void send_to_device(const Target& target, Command command) {
    if (const std::string name = target.device_name(); !name.empty())
        set_text(command.device, config::parse_device_name(name));
    abi::call(target.connect().get(), command);
}

}  // namespace

std::string Target::socket_path() const {
    return socket.empty() ? abi::socket_path_from_environment() : socket;
}

std::string Target::device_name() const {
    if (!device.empty()) return device;
    // $UROCE_DEVICE names a device of the daemon in $UROCE_SOCKET, and not of any other.
    const std::string inherited = variable(abi::kSocketVariable);
    return inherited.empty() || inherited == socket_path() ? variable(abi::kDeviceVariable) : "";
}

Fd Target::connect() const {
    const std::string path = socket_path();
    try {
        return abi::connect_to(path);
    } catch (const Error& error) {
        if (error.code() != ECONNREFUSED && error.code() != ENOENT) throw;
        if (path == abi::default_socket_path())
            fail(error.code(), "no daemon is running; `uroce run` starts one, --socket names one");
        fail(error.code(), "no daemon is listening at {}; start dpdk-uroce with that --socket",
             path);
    }
}

void check_device(const Fd& daemon, const std::string& name) {
    const auto list = abi::call(daemon.get(), abi::ListDevices{});
    std::string names;
    for (const auto& device : std::span(list.devices, list.count)) {
        if (name == device.name) return;
        names += fmt::format("{}{}", names.empty() ? "" : ", ", device.name);
    }
    fail(ENODEV, "there is no device {}; the daemon has {}", quote(name), names);
}

void change_address(const Target& target, const AddressOptions& options, bool add) {
    const addressing::Address address = add || options.ip.contains('/')
                                            ? config::parse_address(options.ip)
                                            : addressing::Address{config::parse_ip(options.ip)};
    const wire::VlanId vlan =
        options.vlan.empty() ? wire::VlanId() : config::parse_vlan(options.vlan);
    abi::ChangeAddress command{
        .add = add, .prefix_length = address.prefix_length, .vlan = vlan.value()};
    std::ranges::copy(address.ip.bytes, command.ip);
    if (!options.mac.empty()) std::ranges::copy(config::parse_mac(options.mac).bytes, command.mac);
    if (!options.gateway.empty())
        std::ranges::copy(config::parse_gateway(options.gateway, address).bytes, command.gateway);
    send_to_device(target, command);
}

void set_link(const Target& target, bool up) { send_to_device(target, abi::SetLink{.up = up}); }

void add_faults(const Target& target, const std::vector<std::string>& rules,
                std::optional<uint64_t> seed) {
    // All are checked before any takes effect.
    std::vector<abi::ChangeFaults> commands;
    if (seed) commands.push_back({abi::ChangeFaults::Action::seed, *seed});
    for (const std::string& rule : rules) {
        auto& field = commands.emplace_back(abi::ChangeFaults{abi::ChangeFaults::Action::add}).rule;
        if (fault::parse_rule(rule).text.copy(field, sizeof field) == sizeof field)
            fail(EINVAL, "a fault rule has at most {} characters", sizeof field - 1);
    }
    const Fd daemon = target.connect();
    for (const abi::ChangeFaults& command : commands) abi::call(daemon.get(), command);
}

void clear_faults(const Target& target) {
    abi::call(target.connect().get(), abi::ChangeFaults{abi::ChangeFaults::Action::clear});
}

}  // namespace uroce::cli
