// A port on any DPDK Ethernet device.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "wire/address.hpp"
#include "worker/port.hpp"

struct rte_mempool;

namespace uroce::net {

struct OpenedEthdev {
    std::unique_ptr<worker::Port> port;
    wire::Mac mac;     // the port's own
    uint32_t mtu = 0;  // what the port can carry: at most what was asked for
};

// `name` is a port that EAL has ("net_memif0", "0000:3b:00.0"), or device arguments to probe
// ("net_memif0,role=server"). The port must be destroyed before the pool and rte_eal_cleanup.
OpenedEthdev open_ethdev(const std::string& name, rte_mempool* pool, unsigned workers,
                         uint32_t mtu);

}  // namespace uroce::net
