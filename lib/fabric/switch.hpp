// The built-in switch, which joins a daemon's devices without any frame leaving it.
#pragma once

#include <memory>

#include "fabric/bottleneck.hpp"
#include "worker/port.hpp"

struct rte_mempool;

namespace uroce::fabric {

// A frame sent on queue N arrives on queue N of its destination, so it stays with its worker.
// Ports may outlive the switch, but not the pool.
class Switch {
public:
    Switch(rte_mempool* pool, unsigned workers);

    // Every worker must poll its queue of every port: a full queue holds up the senders.
    // A rate of 0 means no limit.
    std::unique_ptr<worker::Port> attach(const Bottleneck::Settings& rate = {});

private:
    class Fabric;
    class Port;

    std::shared_ptr<Fabric> fabric_;
};

}  // namespace uroce::fabric
