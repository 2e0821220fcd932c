#include "net/netlink.hpp"

#include <linux/if_ether.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <netlink/netlink.h>
#include <netlink/route/addr.h>
#include <netlink/route/link.h>
#include <netlink/route/link/vlan.h>
#include <netlink/route/route.h>
#include <sys/socket.h>

#include <algorithm>
#include <optional>

#include "base/error.hpp"

namespace uroce::net {
namespace {

void check_netlink(int result) {
    if (result < 0) fail(EIO, "read the kernel's network settings: {}", nl_geterror(result));
}

// Dumps one of the kernel's tables and visits its entries.
template <class Object, class Dump, class Visit>
void for_each(Dump dump, Visit visit) {
    nl_cache* cache = nullptr;
    check_netlink(dump(&cache));
    const std::unique_ptr<nl_cache, void (*)(nl_cache*)> owner(cache, nl_cache_free);
    for (nl_object* entry = nl_cache_get_first(cache); entry; entry = nl_cache_get_next(entry))
        visit(reinterpret_cast<Object*>(entry));
}

// A default route's prefix has a family but no bytes.
std::optional<wire::Gid> to_gid(nl_addr* address) {
    if (!address) return std::nullopt;
    std::array<uint8_t, 16> bytes{};
    std::memcpy(bytes.data(), nl_addr_get_binary_addr(address),
                std::min<size_t>(nl_addr_get_len(address), bytes.size()));
    switch (nl_addr_get_family(address)) {
    case AF_INET: return wire::Gid::from_ipv4(bytes.data());
    case AF_INET6: return wire::Gid::from_bytes(bytes.data());
    default: return std::nullopt;
    }
}

KernelLink to_link(rtnl_link* entry) {
    const unsigned type = rtnl_link_get_arptype(entry);
    KernelLink link{
        .index = static_cast<uint32_t>(rtnl_link_get_ifindex(entry)),
        .name = rtnl_link_get_name(entry),
        .mtu = rtnl_link_get_mtu(entry),
        .ethernet = type == ARPHRD_ETHER || type == ARPHRD_LOOPBACK,
        .up = (rtnl_link_get_flags(entry) & IFF_UP) != 0,
    };
    nl_addr* mac = rtnl_link_get_addr(entry);
    if (mac && nl_addr_get_len(mac) == link.mac.bytes.size())
        std::memcpy(link.mac.bytes.data(), nl_addr_get_binary_addr(mac), link.mac.bytes.size());

    int32_t other_namespace = 0;
    if (rtnl_link_is_vlan(entry) && rtnl_link_vlan_get_protocol(entry) != htobe16(ETH_P_8021AD) &&
        rtnl_link_get_link_netnsid(entry, &other_namespace) < 0) {
        link.parent = rtnl_link_get_link(entry);
        link.vlan = wire::VlanId(rtnl_link_vlan_get_id(entry));
    }
    return link;
}

}  // namespace

Netlink::Netlink() : socket_(nl_socket_alloc(), nl_socket_free) {
    check_netlink(socket_ ? nl_connect(socket_.get(), NETLINK_ROUTE) : -NLE_NOMEM);
}

std::vector<KernelLink> Netlink::links() {
    std::vector<KernelLink> links;
    for_each<rtnl_link>(
        [&](nl_cache** cache) { return rtnl_link_alloc_cache(socket_.get(), AF_UNSPEC, cache); },
        [&](rtnl_link* entry) { links.push_back(to_link(entry)); });
    return links;
}

std::vector<addressing::Address> Netlink::addresses() {
    std::vector<addressing::Address> addresses;
    for_each<rtnl_addr>(
        [&](nl_cache** cache) { return rtnl_addr_alloc_cache(socket_.get(), cache); },
        [&](rtnl_addr* entry) {
            const auto ip = to_gid(rtnl_addr_get_local(entry));
            if (!ip || ip->is_multicast() || rtnl_addr_get_flags(entry) & IFA_F_DADFAILED) return;
            addresses.push_back({
                .ip = *ip,
                .prefix_length = static_cast<uint8_t>(rtnl_addr_get_prefixlen(entry)),
                .interface_index = static_cast<uint32_t>(rtnl_addr_get_ifindex(entry)),
            });
        });
    std::ranges::stable_sort(addresses, {}, [](const addressing::Address& address) {
        return std::pair(!address.ip.is_ipv4(), address.ip.is_link_local());
    });
    return addresses;
}

std::vector<KernelRoute> Netlink::routes() {
    std::vector<KernelRoute> routes;
    for_each<rtnl_route>(
        [&](nl_cache** cache) {
            return rtnl_route_alloc_cache(socket_.get(), AF_UNSPEC, 0, cache);
        },
        [&](rtnl_route* entry) {
            nl_addr* destination = rtnl_route_get_dst(entry);
            const auto prefix = to_gid(destination);
            if (!prefix || rtnl_route_get_table(entry) != RT_TABLE_MAIN ||
                rtnl_route_get_type(entry) != RTN_UNICAST)
                return;
            for (int i = 0; i < rtnl_route_get_nnexthops(entry); ++i) {
                rtnl_nexthop* hop = rtnl_route_nexthop_n(entry, i);
                // An IPv4 route through an IPv6 gateway names it as "via".
                const auto via = to_gid(rtnl_route_nh_get_via(hop));
                const addressing::Route route{
                    .prefix = *prefix,
                    .prefix_length = static_cast<uint8_t>(nl_addr_get_prefixlen(destination)),
                    .gateway = via ? via : to_gid(rtnl_route_nh_get_gateway(hop)),
                    .metric = rtnl_route_get_priority(entry),
                };
                routes.push_back({static_cast<uint32_t>(rtnl_route_nh_get_ifindex(hop)), route});
            }
        });
    return routes;
}

Fd watch_netlink() {
    constexpr std::string_view kAction = "watch the kernel's network settings";
    Fd watch(check(::socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_ROUTE),
                   kAction));
    const sockaddr_nl groups{
        .nl_family = AF_NETLINK,
        .nl_groups = RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR | RTMGRP_IPV4_ROUTE |
                     RTMGRP_IPV6_ROUTE,
    };
    check(::bind(watch.get(), reinterpret_cast<const sockaddr*>(&groups), sizeof groups), kAction);
    return watch;
}

// The tables are read afresh after any change, so lost messages (ENOBUFS) don't matter either.
void drain_netlink(const Fd& watch) {
    while (::recv(watch.get(), nullptr, 0, MSG_TRUNC) >= 0 || errno == ENOBUFS) {
    }
}

}  // namespace uroce::net
