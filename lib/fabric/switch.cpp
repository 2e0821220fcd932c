#include "fabric/switch.hpp"

#include <rte_mbuf.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <mutex>
#include <vector>

#include "abi/limits.hpp"
#include "base/error.hpp"
#include "fabric/station_table.hpp"
#include "wire/packet.hpp"
#include "worker/frames.hpp"

namespace uroce::fabric {
namespace {

using worker::FrameQueue;

using PortSet = uint32_t;
static_assert(abi::kMaxDevices <= StationTable::kPorts);

constexpr uint32_t kShallowestQueue = 32;
constexpr uint32_t kDeepestQueue = 512;

}  // namespace

class Switch::Fabric {
public:
    // One device's queues never hold more than a quarter of the pool.
    Fabric(const rte_mempool& pool, unsigned workers)
        : workers_(workers),
          depth_(std::clamp(pool.size / 4 / workers, kShallowestQueue, kDeepestQueue)),
          queues_(workers * abi::kMaxDevices) {}

    unsigned workers() const { return workers_; }

    unsigned attach() {
        const unsigned port = std::countr_one(attached_.load(std::memory_order_relaxed));
        if (port >= abi::kMaxDevices)
            fail(ENOSPC, "the built-in switch has only {} ports", abi::kMaxDevices);
        attached_.fetch_or(1U << port, std::memory_order_relaxed);
        return port;
    }

    void detach(unsigned port) { attached_.fetch_and(~(1U << port), std::memory_order_relaxed); }

    FrameQueue& queue(unsigned worker, unsigned port) {
        return queues_[worker * abi::kMaxDevices + port];
    }

    // Takes the frame only if every destination has room for it.
    bool forward(unsigned worker, unsigned from, rte_mbuf* frame) {
        const PortSet targets = destinations(from, *frame);
        for (PortSet rest = targets; rest; rest &= rest - 1)
            if (queue(worker, std::countr_zero(rest)).size() == depth_) return false;

        if (targets == 0) {
            rte_pktmbuf_free(frame);
        } else if (!std::has_single_bit(targets)) {
            rte_mbuf_refcnt_update(frame, std::popcount(targets) - 1);
        }
        for (PortSet rest = targets; rest; rest &= rest - 1)
            queue(worker, std::countr_zero(rest)).push(frame);
        return true;
    }

private:
    PortSet destinations(unsigned from, const rte_mbuf& frame) {
        wire::Ethernet header;
        wire::EtherType type{};
        const wire::Bytes bytes{rte_pktmbuf_mtod(&frame, const uint8_t*), frame.data_len};
        if (wire::parse_ethernet(bytes, header, type) == 0) return 0;
        if (!header.source.is_group()) stations_.learn(header.source, header.vlan, from);

        const PortSet attached = attached_.load(std::memory_order_relaxed);
        const auto port = stations_.find(header.destination, header.vlan);
        const PortSet known = port ? attached & (1U << *port) : 0;
        return (known ? known : attached) & ~(1U << from);
    }

    const unsigned workers_;
    const uint32_t depth_;
    std::atomic<PortSet> attached_{0};
    // One worker both fills and empties a queue, so it needs none of rte_ring's ordering.
    std::vector<FrameQueue> queues_;
    StationTable stations_;
};

class Switch::Port final : public worker::Port {
public:
    Port(std::shared_ptr<Fabric> fabric, const Bottleneck::Settings& rate)
        : fabric_(std::move(fabric)), number_(fabric_->attach()) {
        if (rate.bits_per_second) bottleneck_.emplace(rate);
    }
    ~Port() override { fabric_->detach(number_); }

    unsigned queues() const override { return fabric_->workers(); }
    bool is_internal() const override { return true; }
    Link link() override { return {.up = true}; }

    bool has_rate() const override { return bottleneck_.has_value(); }
    std::optional<Admission> admit(Time now, size_t frame_size) override {
        const std::scoped_lock lock(bottleneck_lock_);
        return bottleneck_->admit(now, frame_size);
    }

    size_t receive(unsigned queue, std::span<rte_mbuf*> frames) override {
        FrameQueue& waiting = fabric_->queue(queue, number_);
        const size_t count = std::min<size_t>(waiting.size(), frames.size());
        for (rte_mbuf*& frame : frames.first(count)) frame = waiting.take();
        return count;
    }

    size_t transmit(unsigned queue, std::span<rte_mbuf*> frames) override {
        size_t sent = 0;
        while (sent < frames.size() && fabric_->forward(queue, number_, frames[sent])) ++sent;
        return sent;
    }

private:
    const std::shared_ptr<Fabric> fabric_;
    const unsigned number_;
    std::optional<Bottleneck> bottleneck_;
    std::mutex bottleneck_lock_;
};

Switch::Switch(rte_mempool* pool, unsigned workers)
    : fabric_(std::make_shared<Fabric>(*pool, workers)) {}

std::unique_ptr<worker::Port> Switch::attach(const Bottleneck::Settings& rate) {
    return std::make_unique<Port>(fabric_, rate);
}

}  // namespace uroce::fabric
