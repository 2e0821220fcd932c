#include "net/ethdev_traits.hpp"

#include <linux/if_packet.h>
#include <rte_dev.h>
#include <rte_devargs.h>
#include <rte_ethdev.h>
#include <rte_kvargs.h>
#include <unistd.h>

#include <algorithm>
#include <memory>
#include <string_view>

#include "base/error.hpp"

namespace uroce::net {
namespace {

constexpr uint32_t kMbufOverhead = RTE_CACHE_LINE_SIZE + sizeof(rte_mbuf) + RTE_PKTMBUF_HEADROOM;

class DeviceArguments {
public:
    explicit DeviceArguments(const rte_devargs* given)
        : pairs_(rte_kvargs_parse(given && given->args ? given->args : "", nullptr),
                 rte_kvargs_free) {}

    std::string_view text(const char* key) const {
        const char* value = rte_kvargs_get(pairs_.get(), key);
        return value ? value : "";
    }
    uint32_t number(const char* key, uint32_t absent) const {
        const char* value = rte_kvargs_get(pairs_.get(), key);
        return value ? std::strtoul(value, nullptr, 10) : absent;
    }

private:
    std::unique_ptr<rte_kvargs, void (*)(rte_kvargs*)> pairs_;
};

uint32_t less(uint32_t size, uint32_t overhead) { return size - std::min(size, overhead); }

EthdevTraits reported(const rte_eth_dev_info& info) {
    const bool states_mtu = info.max_mtu != UINT16_MAX && info.max_mtu != 0;
    const uint32_t mtu =
        states_mtu ? info.max_mtu : less(info.max_rx_pktlen, RTE_ETHER_HDR_LEN + RTE_ETHER_CRC_LEN);
    // A QP's frames share one UDP source port, and so one queue.
    const uint64_t rss_types = info.flow_type_rss_offloads & (RTE_ETH_RSS_IP | RTE_ETH_RSS_UDP);
    return {
        .largest_mtu = mtu,
        .largest_configured_mtu = mtu,
        .scatter = (info.rx_offload_capa & RTE_ETH_RX_OFFLOAD_SCATTER) != 0,
        .receive_queues = rss_types ? info.max_rx_queues : uint16_t{1},
        .transmit_queues = info.max_tx_queues,
        .rss_types = rss_types,
    };
}

// These drivers' queues are made by their device arguments.
void use_every_queue(EthdevTraits& traits, const rte_eth_dev_info& info) {
    traits.receive_queues = info.max_rx_queues;
    traits.all_queues_receive = true;
}

// It reports Ethernet's 1518 bytes and carries more. But DPDK 22.11 corrupts the ring when a frame
// spans buffers, so a frame must fit in one. Both ends must have as many queues as each other.
void correct_memif(EthdevTraits& traits, const DeviceArguments& arguments) {
    traits.largest_mtu = less(arguments.number("bsize", 2048), kTaggedHeader);
    const std::string_view role = arguments.text("role");
    traits.connects = role != "server" && role != "master";
}

// It reports 1518 bytes too. It cuts frames to its ring's slots, and wants mbufs that hold a slot.
void correct_af_packet(EthdevTraits& traits, const DeviceArguments& arguments) {
    const uint32_t slot = arguments.number("framesz", 2048);
    traits.largest_mtu = less(slot, TPACKET_ALIGN(TPACKET2_HDRLEN + TPACKET_ALIGNMENT));
    traits.has_packet_socket = true;
    if (slot > wire::kMaxFrameSize) {
        traits.own_buffer_size = std::min<uint32_t>(slot, 1U << 15) + kMbufOverhead;
        traits.own_buffers = 1024;
    }
}

// The kernel takes the mbufs themselves, which must be a page each at most. The driver keeps 2,048
// for receiving and up to as many that were sent.
void correct_af_xdp(EthdevTraits& traits) {
    constexpr uint32_t kXdpHeadroom = 256;
    traits.own_buffer_size = 4096;
    traits.own_buffers = 5120;
    traits.largest_mtu = std::min(
        traits.largest_mtu, traits.own_buffer_size - kMbufOverhead - kXdpHeadroom - kTaggedHeader);
}

// It reads only after a signal, which may come later than the event on its descriptor.
void correct_tap(EthdevTraits& traits, const DeviceArguments& arguments) {
    traits.largest_mtu = std::min<uint32_t>(traits.largest_mtu, RTE_ETHER_MTU);
    traits.interrupts = false;
    traits.peer_has_mac = arguments.text("remote").empty();
}

}  // namespace

EthdevTraits EthdevTraits::of(uint16_t port) {
    rte_eth_dev_info info{};
    if (const int result = rte_eth_dev_info_get(port, &info); result != 0)
        fail(-result, "read the capabilities of DPDK port {}: {}", port, std::strerror(-result));
    const std::string_view driver = info.driver_name;
    const DeviceArguments arguments(rte_dev_devargs(info.device));

    EthdevTraits traits = reported(info);
    if (driver == "net_af_packet" || driver == "net_af_xdp" || driver == "net_pcap") {
        traits.kernel_interface = info.if_index;
        use_every_queue(traits, info);
    }
    if (driver == "net_memif") correct_memif(traits, arguments);
    if (driver == "net_af_packet") correct_af_packet(traits, arguments);
    if (driver == "net_af_xdp") correct_af_xdp(traits);
    if (driver == "net_tap") correct_tap(traits, arguments);
    return traits;
}

}  // namespace uroce::net
