#include "attachments.hpp"

#include "base/error.hpp"
#include "config/values.hpp"
#include "fabric/switch.hpp"
#include "net/ethdev.hpp"
#include "net/host.hpp"
#include "net/interface.hpp"
#include "net/netlink.hpp"

namespace uroce::app {
namespace {

using addressing::Settings;

objects::Attachment to_switch(const config::Device& device, uint8_t index,
                              std::unique_ptr<worker::Port> port) {
    const Settings bare{.mac = {{0x02, 0x75, 0x72, 0, 0, static_cast<uint8_t>(index + 1)}},
                        .mtu = device.mtu.value_or(Settings().mtu)};
    if (!device.is_default)
        return {std::move(port), "switch", [settings = bare] { return Settings(settings); }};

    const auto changes = std::make_shared<Fd>(net::watch_netlink());
    const auto mirror_host = [bare, changes] {
        net::drain_netlink(*changes);
        Settings settings = bare;
        settings.addresses = net::host_addresses();
        return settings;
    };
    return {std::move(port), "switch", mirror_host, changes->get()};
}

objects::Attachment to_interface(const config::Device& device, rte_mempool* pool,
                                 unsigned workers) {
    const auto interface = std::make_shared<net::Interface>(device.interface);
    return {interface->open_port(pool, workers), "interface " + device.interface,
            [interface] { return interface->settings(); }, interface->descriptor()};
}

objects::Attachment to_ethdev(const config::Device& device, rte_mempool* pool, unsigned workers) {
    net::OpenedEthdev opened =
        net::open_ethdev(device.port, pool, workers, device.mtu.value_or(Settings().mtu));
    return {std::move(opened.port), std::string(config::without_arguments(device.port)),
            [settings = Settings{.mac = opened.mac, .mtu = opened.mtu}] { return settings; }};
}

}  // namespace

std::vector<objects::Attachment> attach_all(const config::Config& config, rte_mempool* pool,
                                            unsigned workers) {
    fabric::Switch fabric(pool, workers);
    const fabric::Bottleneck::Settings rate{config.fabric.bits_per_second,
                                            config.fabric.queue_bytes};
    std::vector<objects::Attachment> attachments;
    for (const config::Device& device : config.devices) {
        try {
            attachments.push_back(device.on_switch()
                                      ? to_switch(device, attachments.size(), fabric.attach(rate))
                                  : device.port.empty() ? to_interface(device, pool, workers)
                                                        : to_ethdev(device, pool, workers));
        } catch (const Error& error) {
            fail(error.code(), "{}{}: {}", device.place, device.name, error.what());
        }
    }
    return attachments;
}

}  // namespace uroce::app
