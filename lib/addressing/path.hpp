// Where an address handle or a QP sends: resolved once by the control plane, read by workers.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "wire/packet.hpp"

namespace uroce::addressing {

// The one part of a path that changes while it is in use.
struct NextHop {
    static constexpr uint64_t kPort = 1ULL << 48;      // frames leave through the port
    static constexpr uint64_t kLoopback = 1ULL << 49;  // frames return to this device

    // A MAC as an integer, with one or both flags. Zero while the neighbour is unknown, and once
    // the source GID is gone.
    std::atomic<uint64_t> target{0};
};

struct Path {
    wire::Envelope envelope;  // its destination MAC is left to the next hop
    wire::HeaderTemplate header;
    std::shared_ptr<const NextHop> next_hop;
    uint8_t gid_index = 0;
};

}  // namespace uroce::addressing
