// Configures and starts a port with as much as its driver turns out to accept.
#pragma once

#include <cstdint>
#include <vector>

#include "net/ethdev_handle.hpp"
#include "net/ethdev_traits.hpp"

struct rte_mempool;

namespace uroce::net {

struct EthdevLayout {
    uint32_t mtu = 0;
    uint16_t receive_queues = 1;
    uint16_t transmit_queues = 1;  // one for each worker that uses the port; never more than above
    bool interrupts = false;

    bool operator==(const EthdevLayout&) const = default;
};

// A port that connects is left for the caller to start.
EthdevLayout set_up_ethdev(const EthdevHandle& port, const EthdevTraits& traits, rte_mempool* pool,
                           unsigned workers, uint32_t mtu);

// For each worker's queue, a descriptor that signals frames, or -1. They stay the driver's.
std::vector<int> find_wake_descriptors(uint16_t port, const EthdevTraits& traits,
                                       const EthdevLayout& layout);

}  // namespace uroce::net
