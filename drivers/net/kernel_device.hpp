// What every port that rides on a kernel interface asks of that interface.
#pragma once

#include <cstdint>
#include <set>
#include <span>

#include "base/fd.hpp"
#include "worker/port.hpp"

struct ifreq;

namespace uroce::net {

// Receives nothing until it is bound.
Fd open_packet_socket();

class KernelDevice {
public:
    explicit KernelDevice(uint32_t index);

    wire::Mac mac() const;
    uint32_t mtu() const;
    // Down if the interface is gone.
    worker::Port::Link link() const;
    // The kernel counts these beside the host's own, and takes them back when we end.
    void accept(std::span<const wire::Mac> macs);

private:
    bool query(unsigned long command, ifreq& request) const;
    bool change_membership(int option, wire::Mac mac) const;

    uint32_t index_;
    Fd socket_;
    std::set<wire::Mac> accepted_;
};

}  // namespace uroce::net
