#include "net/interface.hpp"

#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <map>
#include <set>

#include "abi/limits.hpp"
#include "base/error.hpp"
#include "base/join.hpp"
#include "net/kernel_device.hpp"
#include "net/netlink.hpp"
#include "net/packet_queue.hpp"
#include "net/socket_filter.hpp"

namespace uroce::net {
namespace {

// Two devices with the same addresses would take each other's packets. An abstract socket name is
// a lock that belongs to the network namespace and ends with its holder.
Fd claim_interface(uint32_t index, const std::string& name) {
    Fd claim(check(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "open a socket"));
    sockaddr_un address{.sun_family = AF_UNIX};
    const char* end = fmt::format_to(&address.sun_path[1], "uroce-interface-{}", index);
    const auto size = static_cast<socklen_t>(end - reinterpret_cast<char*>(&address));
    const int result = ::bind(claim.get(), reinterpret_cast<const sockaddr*>(&address), size);
    if (result < 0 && errno == EADDRINUSE)
        fail(EBUSY, "interface {} already has a uroce device; share its daemon with --socket",
             name);
    check(result, "claim the interface");
    return claim;
}

class InterfacePort final : public worker::Port {
public:
    InterfacePort(uint32_t index, const std::string& name, rte_mempool* pool, unsigned workers)
        : device_(index), claim_(claim_interface(index, name)) {
        queues_.push_back(std::make_unique<PacketQueue>(index, pool));
        const auto group = workers > 1 ? queues_.front()->start_group() : std::nullopt;
        while (group && queues_.size() < workers)
            queues_.emplace_back(std::make_unique<PacketQueue>(index, pool))->join_group(*group);
    }

    unsigned queues() const override { return queues_.size(); }
    size_t receive(unsigned queue, std::span<rte_mbuf*> frames) override {
        return queues_[queue]->receive(frames);
    }
    size_t transmit(unsigned queue, std::span<rte_mbuf*> frames) override {
        return queues_[queue]->transmit(frames);
    }
    int wake_descriptor(unsigned queue) const override { return queues_[queue]->descriptor(); }
    Link link() override { return device_.link(); }
    void accept(std::span<const wire::Mac> macs) override { device_.accept(macs); }
    uint64_t missed() const override {
        uint64_t total = 0;
        for (const auto& queue : queues_) total += queue->missed();
        return total;
    }

private:
    KernelDevice device_;
    Fd claim_;
    Fd ipv4_silencer_ = silence_roce_port(AF_INET);
    Fd ipv6_silencer_ = silence_roce_port(AF_INET6);
    std::vector<std::unique_ptr<PacketQueue>> queues_;
};

KernelLink find_link(const std::string& name) {
    std::vector<std::string> names;
    for (const KernelLink& link : Netlink().links()) {
        if (link.name == name && !link.ethernet)
            fail(EINVAL, "interface {} does not carry Ethernet frames", name);
        if (link.name == name) return link;
        names.push_back(link.name);
    }
    fail(ENODEV, "there is no interface \"{}\"; this network namespace has {}", name,
         join(names, ", "));
}

// The interface itself, as if untagged, and the VLAN interfaces on it, by index.
using Members = std::map<uint32_t, KernelLink>;

Members members_of(KernelLink base, const std::vector<KernelLink>& links) {
    base.vlan = {};
    Members members{{base.index, base}};
    // A link that goes down takes its VLANs down too; their GIDs stay, like its own.
    for (const KernelLink& link : links)
        if (link.parent == base.index && (link.up || !base.up)) members.emplace(link.index, link);
    return members;
}

std::vector<addressing::Address> addresses_of(const KernelLink& base, const Members& members,
                                              Netlink& kernel) {
    std::vector<addressing::Address> addresses;
    std::set<std::pair<wire::Gid, wire::VlanId>> seen{{wire::Gid::link_local(base.mac), {}}};
    for (addressing::Address address : kernel.addresses()) {
        const auto member = members.find(address.interface_index);
        if (member == members.end()) continue;
        address.vlan = member->second.vlan;
        if (member->second.mac != base.mac) address.mac = member->second.mac;
        if (seen.emplace(address.ip, address.vlan).second) addresses.push_back(address);
    }
    addresses.resize(std::min<size_t>(addresses.size(), abi::kMaxGids - 1));
    return addresses;
}

std::vector<addressing::Route> routes_of(const Members& members, Netlink& kernel) {
    std::vector<addressing::Route> routes;
    for (auto [index, route] : kernel.routes()) {
        const auto member = members.find(index);
        if (member == members.end()) continue;
        route.vlan = member->second.vlan;
        routes.push_back(route);
    }
    return routes;
}

}  // namespace

Interface::Interface(const std::string& name) : changes_(watch_netlink()), name_(name) {
    const KernelLink link = find_link(name);
    bare_ = {.mac = link.mac, .mtu = link.mtu, .interface_index = link.index};
}

std::unique_ptr<worker::Port> Interface::open_port(rte_mempool* pool, unsigned workers) const {
    return std::make_unique<InterfacePort>(bare_.interface_index, name_, pool, workers);
}

addressing::Settings Interface::settings() {
    drain_netlink(changes_);
    Netlink kernel;
    const std::vector<KernelLink> links = kernel.links();
    const auto base = std::ranges::find(links, bare_.interface_index, &KernelLink::index);
    if (base == links.end()) return bare_;
    bare_.mac = base->mac;
    bare_.mtu = base->mtu;

    const Members members = members_of(*base, links);
    addressing::Settings settings = bare_;
    settings.addresses = addresses_of(*base, members, kernel);
    settings.routes = routes_of(members, kernel);
    return settings;
}

}  // namespace uroce::net
