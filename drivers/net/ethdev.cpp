#include "net/ethdev.hpp"

#include <rte_ethdev.h>
#include <rte_ether.h>
#include <rte_mbuf.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <optional>
#include <set>

#include "base/error.hpp"
#include "net/ethdev_connection.hpp"
#include "net/ethdev_setup.hpp"
#include "net/kernel_device.hpp"
#include "wire/packet.hpp"

namespace uroce::net {
namespace {

// Frames that a worker still holds keep their pool until EAL ends.
struct FreeIfUnused {
    void operator()(rte_mempool* pool) const {
        if (rte_mempool_full(pool)) rte_mempool_free(pool);
    }
};
using OwnPool = std::unique_ptr<rte_mempool, FreeIfUnused>;

// Objects are not spread over memory channels, which would make them larger than asked.
OwnPool make_own_pool(const EthdevHandle& port, const EthdevTraits& traits) {
    if (traits.own_buffers == 0) return nullptr;
    static unsigned pools_made = 0;
    const uint32_t count = traits.own_buffers * traits.receive_queues;
    OwnPool pool(rte_mempool_create(fmt::format("uroce-port-{}", pools_made++).c_str(), count,
                                    traits.own_buffer_size - RTE_CACHE_LINE_SIZE, 32,
                                    sizeof(rte_pktmbuf_pool_private), rte_pktmbuf_pool_init,
                                    nullptr, rte_pktmbuf_init, nullptr, SOCKET_ID_ANY,
                                    RTE_MEMPOOL_F_NO_SPREAD | RTE_MEMPOOL_F_NO_IOVA_CONTIG));
    if (!pool)
        fail(ENOMEM, "port {} needs {} buffers of {} bytes; give EAL more memory with -m",
             port.name(), count, traits.own_buffer_size);
    return pool;
}

std::optional<KernelDevice> kernel_device(const EthdevTraits& traits) {
    if (traits.kernel_interface == 0) return std::nullopt;
    return KernelDevice(traits.kernel_interface);
}

rte_ether_addr to_dpdk(wire::Mac mac) { return std::bit_cast<rte_ether_addr>(mac); }

class EthdevPort final : public worker::Port {
public:
    EthdevPort(const std::string& name, rte_mempool* pool, unsigned workers, uint32_t mtu)
        : handle_(name),
          traits_(EthdevTraits::of(id())),
          kernel_(kernel_device(traits_)),
          frame_room_(rte_pktmbuf_data_room_size(pool) - RTE_PKTMBUF_HEADROOM) {
        own_pool_ = make_own_pool(handle_, traits_);
        mtu = std::min({mtu, traits_.largest_mtu, frame_room_ - kTaggedHeader - RTE_ETHER_CRC_LEN,
                        kernel_ ? kernel_->mtu() : mtu});
        layout_ = set_up_ethdev(handle_, traits_, own_pool_ ? own_pool_.get() : pool, workers, mtu);
        wake_descriptors_ = find_wake_descriptors(id(), traits_, layout_);
        turns_.resize(queues());
        if (traits_.connects) connection_.emplace(id());
        // Filters alone are not enough: some NICs then pass only the VLANs that they were told of.
        if (!kernel_) {
            rte_eth_promiscuous_enable(id());
            all_multicast_ = rte_eth_allmulticast_enable(id()) == 0;
        }
    }

    uint32_t mtu() const { return layout_.mtu; }

    wire::Mac mac() const {
        if (kernel_) return kernel_->mac();
        rte_ether_addr address{};
        rte_eth_macaddr_get(id(), &address);
        if (!rte_is_valid_assigned_ether_addr(&address)) rte_eth_random_addr(address.addr_bytes);
        if (traits_.peer_has_mac) address.addr_bytes[0] ^= 0x04;
        return std::bit_cast<wire::Mac>(address);
    }

    unsigned queues() const override { return layout_.transmit_queues; }

    size_t receive(unsigned queue, std::span<rte_mbuf*> frames) override {
        size_t count = 0;
        // With more queues than workers, a worker takes its own in turn.
        uint16_t& turn = turns_[queue].next;
        for (unsigned tried = queue; count == 0 && tried < layout_.receive_queues;
             tried += queues()) {
            const auto from = static_cast<uint16_t>(queue + turn);
            turn = from + queues() < layout_.receive_queues ? turn + queues() : 0;
            count = call_driver(
                [&] { return rte_eth_rx_burst(id(), from, frames.data(), frames.size()); });
        }

        size_t kept = 0;
        for (rte_mbuf* frame : frames.first(count)) {
            if (make_plain(frame)) {
                frames[kept++] = frame;
            } else {
                rte_pktmbuf_free(frame);
                unusable_.fetch_add(1, std::memory_order_relaxed);
            }
        }
        return kept;
    }

    size_t transmit(unsigned queue, std::span<rte_mbuf*> frames) override {
        size_t taken = 0;
        while (taken < frames.size()) {
            // Drivers variously refuse an overlong frame for ever, or overrun a buffer with it.
            const auto rest = frames.subspan(taken);
            const size_t fitting =
                std::ranges::find_if(rest,
                                     [this](const rte_mbuf* frame) {
                                         return frame->pkt_len > layout_.mtu + kTaggedHeader;
                                     }) -
                rest.begin();
            const size_t sent =
                call_driver([&] { return rte_eth_tx_burst(id(), queue, rest.data(), fitting); });
            taken += sent;
            if (sent < fitting) break;
            if (fitting < rest.size()) rte_pktmbuf_free(frames[taken++]);
        }
        if (up_.load(std::memory_order_relaxed)) return taken;
        // Without a link, the driver's queue would never drain.
        rte_pktmbuf_free_bulk(frames.data() + taken, frames.size() - taken);
        return frames.size();
    }

    int wake_descriptor(unsigned queue) const override { return wake_descriptors_[queue]; }
    void before_sleep(unsigned queue) override {
        if (wake_descriptors_[queue] >= 0) rte_eth_dev_rx_intr_enable(id(), queue);
    }
    void after_sleep(unsigned queue) override {
        if (wake_descriptors_[queue] >= 0) rte_eth_dev_rx_intr_disable(id(), queue);
    }

    Link link() override {
        const Link link = kernel_ ? kernel_->link() : driver_link();
        up_.store(link.up, std::memory_order_relaxed);
        if (connection_) connection_->maintain(link.up);
        return link;
    }

    // For ports that aren't allowed to be promiscuous, such as most virtual functions.
    void accept(std::span<const wire::Mac> macs) override {
        if (kernel_) return kernel_->accept(macs);
        std::set<wire::Mac> unicast;
        std::vector<rte_ether_addr> groups;
        for (const wire::Mac mac : macs) {
            if (mac.is_group()) {
                groups.push_back(to_dpdk(mac));
            } else {
                unicast.insert(mac);
            }
        }
        if (!all_multicast_) rte_eth_dev_set_mc_addr_list(id(), groups.data(), groups.size());
        filter_unicast(unicast);
    }

    uint64_t missed() const override {
        rte_eth_stats stats{};
        rte_eth_stats_get(id(), &stats);
        return stats.imissed + stats.ierrors + unusable_.load(std::memory_order_relaxed);
    }

private:
    struct alignas(RTE_CACHE_LINE_SIZE) Turn {
        uint16_t next = 0;
    };

    uint16_t id() const { return handle_.id(); }

    template <class Burst>
    size_t call_driver(Burst burst) {
        if (!connection_) return burst();
        const std::unique_lock lock = connection_->try_use();
        return lock ? burst() : 0;
    }

    bool make_plain(rte_mbuf*& frame) const {
        if (rte_pktmbuf_linearize(frame) != 0) return false;
        if (frame->ol_flags & RTE_MBUF_F_RX_VLAN_STRIPPED && rte_vlan_insert(&frame) != 0)
            return false;
        return frame->pkt_len <= frame_room_;
    }

    Link driver_link() const {
        rte_eth_link link{};
        if (rte_eth_link_get_nowait(id(), &link) != 0 || !link.link_status) return {};
        return {true, link.link_speed == RTE_ETH_SPEED_NUM_UNKNOWN ? 0 : link.link_speed};
    }

    void filter_unicast(std::set<wire::Mac> wanted) {
        rte_ether_addr own{};
        rte_eth_macaddr_get(id(), &own);
        wanted.erase(std::bit_cast<wire::Mac>(own));
        for (const wire::Mac mac : filtered_) {
            rte_ether_addr address = to_dpdk(mac);
            if (!wanted.contains(mac)) rte_eth_dev_mac_addr_remove(id(), &address);
        }
        for (const wire::Mac mac : wanted) {
            rte_ether_addr address = to_dpdk(mac);
            if (!filtered_.contains(mac)) rte_eth_dev_mac_addr_add(id(), &address, 0);
        }
        filtered_ = std::move(wanted);
    }

    OwnPool own_pool_;  // outlives the driver's queues
    const EthdevHandle handle_;
    const EthdevTraits traits_;
    std::optional<KernelDevice> kernel_;
    const uint32_t frame_room_;
    EthdevLayout layout_;
    std::vector<int> wake_descriptors_;
    std::vector<Turn> turns_;
    std::optional<EthdevConnection> connection_;
    bool all_multicast_ = false;
    std::set<wire::Mac> filtered_;
    std::atomic<bool> up_{false};
    std::atomic<uint64_t> unusable_{0};
};

}  // namespace

OpenedEthdev open_ethdev(const std::string& name, rte_mempool* pool, unsigned workers,
                         uint32_t mtu) {
    auto port = std::make_unique<EthdevPort>(name, pool, workers, mtu);
    port->link();
    OpenedEthdev opened{.mac = port->mac(), .mtu = port->mtu()};
    opened.port = std::move(port);
    return opened;
}

}  // namespace uroce::net
