#include "net/ethdev_setup.hpp"

#include <linux/if_packet.h>
#include <rte_ethdev.h>
#include <sys/socket.h>

#include <algorithm>
#include <bit>
#include <filesystem>

#include "base/error.hpp"

namespace uroce::net {
namespace {

// Shared out among a port's queues, which leaves a quarter of its mbufs to the workers.
constexpr unsigned kReceiveDescriptors = 2048;
constexpr unsigned kTransmitDescriptors = 1024;

struct Outcome {
    int result = 0;
    const char* step = "";
};

rte_eth_conf configuration(const EthdevTraits& traits, const EthdevLayout& layout) {
    rte_eth_conf conf{};
    conf.rxmode.mtu =
        std::min(std::max<uint32_t>(layout.mtu, RTE_ETHER_MTU), traits.largest_configured_mtu);
    // Many NICs round a buffer's size down, and then need two for a largest frame.
    if (traits.scatter && layout.mtu > RTE_ETHER_MTU)
        conf.rxmode.offloads = RTE_ETH_RX_OFFLOAD_SCATTER;
    if (traits.rss_types && layout.receive_queues > 1) {
        conf.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
        conf.rx_adv_conf.rss_conf.rss_hf = traits.rss_types;
    }
    conf.intr_conf.rxq = layout.interrupts;
    return conf;
}

Outcome attempt(uint16_t port, const EthdevTraits& traits, const EthdevLayout& layout,
                rte_mempool* pool) {
    const rte_eth_conf conf = configuration(traits, layout);
    int result = rte_eth_dev_configure(port, layout.receive_queues, layout.transmit_queues, &conf);
    if (result != 0) return {result, "configure"};

    auto receive = static_cast<uint16_t>(
        std::bit_floor(std::max(kReceiveDescriptors / layout.receive_queues, 64U)));
    auto transmit =
        static_cast<uint16_t>(std::bit_floor(kTransmitDescriptors / layout.transmit_queues));
    result = rte_eth_dev_adjust_nb_rx_tx_desc(port, &receive, &transmit);
    const auto socket = static_cast<unsigned>(pool->socket_id);
    for (uint16_t queue = 0; result == 0 && queue < layout.receive_queues; ++queue)
        result = rte_eth_rx_queue_setup(port, queue, receive, socket, nullptr, pool);
    for (uint16_t queue = 0; result == 0 && queue < layout.transmit_queues; ++queue)
        result = rte_eth_tx_queue_setup(port, queue, transmit, socket, nullptr);
    if (result != 0) return {result, "set up the queues of"};

    return {traits.connects ? 0 : rte_eth_dev_start(port), "start"};
}

// Drivers report what their family can do; the device, its host or its kernel module may do less.
std::vector<EthdevLayout> layouts_by_preference(const EthdevTraits& traits, unsigned workers,
                                                uint32_t mtu) {
    const auto most = static_cast<uint16_t>(
        std::max(1U, std::min<unsigned>({workers, traits.receive_queues, traits.transmit_queues})));
    std::vector<EthdevLayout> layouts;
    for (const uint32_t size : {mtu, std::min<uint32_t>(mtu, RTE_ETHER_MTU)})
        for (const uint16_t queues : {most, uint16_t{1}})
            for (const bool interrupts : {traits.interrupts, false}) {
                const uint16_t receiving =
                    traits.all_queues_receive ? traits.receive_queues : queues;
                const EthdevLayout layout{size, std::max(receiving, queues), queues, interrupts};
                if (std::ranges::count(layouts, layout) == 0) layouts.push_back(layout);
            }
    return layouts;
}

// The af_packet driver has no interrupts, and doesn't give out its sockets.
std::vector<int> packet_sockets_on(uint32_t interface_index) {
    std::vector<int> sockets;
    std::error_code without_proc;
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", without_proc)) {
        const int fd = std::stoi(entry.path().filename());
        sockaddr_ll address{};
        socklen_t size = sizeof address;
        if (::getsockname(fd, reinterpret_cast<sockaddr*>(&address), &size) == 0 &&
            address.sll_family == AF_PACKET &&
            address.sll_ifindex == static_cast<int>(interface_index))
            sockets.push_back(fd);
    }
    return sockets;
}

}  // namespace

EthdevLayout set_up_ethdev(const EthdevHandle& port, const EthdevTraits& traits, rte_mempool* pool,
                           unsigned workers, uint32_t mtu) {
    Outcome outcome;
    for (const EthdevLayout& layout : layouts_by_preference(traits, workers, mtu)) {
        outcome = attempt(port.id(), traits, layout, pool);
        if (outcome.result == 0) return layout;
    }
    fail(EIO, "{} port {}: {}", outcome.step, port.name(), rte_strerror(std::abs(outcome.result)));
}

std::vector<int> find_wake_descriptors(uint16_t port, const EthdevTraits& traits,
                                       const EthdevLayout& layout) {
    std::vector<int> descriptors(layout.transmit_queues, -1);
    if (traits.has_packet_socket && layout.receive_queues == 1) {
        const std::vector<int> sockets = packet_sockets_on(traits.kernel_interface);
        return sockets.size() == 1 ? sockets : descriptors;
    }
    if (!layout.interrupts || layout.receive_queues != layout.transmit_queues) return descriptors;
    for (uint16_t queue = 0; queue < layout.receive_queues; ++queue)
        if (rte_eth_dev_rx_intr_disable(port, queue) == 0)
            descriptors[queue] = rte_eth_dev_rx_intr_ctl_q_get_fd(port, queue);
    return descriptors;
}

}  // namespace uroce::net
