// What a port can do: its driver's own report, corrected where that is known to mislead.
#pragma once

#include <cstdint>

#include "wire/packet.hpp"

namespace uroce::net {

inline constexpr uint32_t kTaggedHeader = wire::kEthernetSize + wire::kVlanTagSize;

struct EthdevTraits {
    uint32_t largest_mtu = 0;
    uint32_t largest_configured_mtu = 0;  // what rte_eth_dev_configure accepts
    bool scatter = false;

    uint16_t receive_queues = 1;  // the most that frames can be spread over
    uint16_t transmit_queues = 1;
    uint64_t rss_types = 0;
    bool all_queues_receive = false;  // whether or not they are polled
    bool interrupts = true;           // worth trying

    uint32_t kernel_interface = 0;  // the index of one that the driver attaches to
    bool has_packet_socket = false;
    bool peer_has_mac = false;  // the port's MAC is in use at its other end
    bool connects = false;      // it starts only once its peer is there, and again for the next

    // For a driver that can't receive into the daemon's mbufs: the size of a whole pool object,
    // and how many of them each queue needs.
    uint32_t own_buffer_size = 0;
    uint32_t own_buffers = 0;

    static EthdevTraits of(uint16_t port);
};

}  // namespace uroce::net
