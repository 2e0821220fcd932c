// A kernel network interface that a device shares with the host.
#pragma once

#include <memory>
#include <string>

#include "addressing/settings.hpp"
#include "base/fd.hpp"
#include "worker/port.hpp"

struct rte_mempool;

namespace uroce::net {

class Interface {
public:
    explicit Interface(const std::string& name);

    // While the port lives, the kernel doesn't answer RoCE frames with ICMP errors.
    std::unique_ptr<worker::Port> open_port(rte_mempool* pool, unsigned workers) const;

    // Readable when the settings or the port's link may have changed, until settings() is called.
    int descriptor() const { return changes_.get(); }
    // The MAC, MTU, addresses and routes of the interface and of the VLAN interfaces on it.
    // If the interface has been deleted, it has no addresses.
    addressing::Settings settings();

private:
    Fd changes_;
    std::string name_;
    addressing::Settings bare_;  // as last seen, without addresses and routes
};

}  // namespace uroce::net
