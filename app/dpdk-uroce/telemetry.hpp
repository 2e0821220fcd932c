#pragma once

#include "server/server.hpp"

namespace uroce::app {

// Answers /uroce/list and /uroce/counters on DPDK's telemetry socket, while it exists.
class Telemetry {
public:
    explicit Telemetry(server::Server& server);
    Telemetry(const Telemetry&) = delete;
    ~Telemetry();
};

}  // namespace uroce::app
