// One worker's packet socket on a kernel interface.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <span>

#include "base/fd.hpp"
#include "base/mapping.hpp"

struct rte_mbuf;
struct rte_mempool;
struct tpacket2_hdr;

namespace uroce::net {

// DPDK's af_packet driver has no filter and no descriptor to sleep on, sees the host's outgoing
// frames, and blocks when its transmit ring is full.
class alignas(64) PacketQueue {
public:
    PacketQueue(uint32_t interface_index, rte_mempool* pool);

    // The kernel spreads frames over a group's queues by flow. Some kernels can't make a group
    // while the interface is down.
    std::optional<uint16_t> start_group();
    void join_group(uint16_t group);

    int descriptor() const { return socket_.get(); }
    size_t receive(std::span<rte_mbuf*> frames);
    size_t transmit(std::span<rte_mbuf*> frames);
    uint64_t missed();

private:
    tpacket2_hdr& next_slot() const;

    rte_mempool* pool_;
    Fd socket_;
    Mapping ring_;
    uint32_t next_ = 0;
    std::atomic<uint64_t> missed_{0};
};

}  // namespace uroce::net
