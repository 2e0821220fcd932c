#pragma once

#include <cstdint>
#include <string>

namespace uroce::net {

// Owns one of EAL's Ethernet ports, and closes it.
class EthdevHandle {
public:
    // Takes a port's name, or device arguments to probe.
    explicit EthdevHandle(const std::string& specification);
    EthdevHandle(const EthdevHandle&) = delete;
    EthdevHandle& operator=(const EthdevHandle&) = delete;
    ~EthdevHandle();

    uint16_t id() const { return id_; }
    std::string name() const;

private:
    uint16_t id_;
};

}  // namespace uroce::net
