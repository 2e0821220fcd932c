// The kernel's links, addresses and routes as values.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "addressing/settings.hpp"
#include "base/fd.hpp"

struct nl_sock;

namespace uroce::net {

struct KernelLink {
    uint32_t index = 0;
    std::string name;
    wire::Mac mac;
    uint32_t mtu = 0;
    bool ethernet = false;  // the loopback interface has Ethernet headers too
    bool up = false;        // administratively
    uint32_t parent = 0;    // of an 802.1Q interface in the same namespace
    wire::VlanId vlan;
};

struct KernelRoute {
    uint32_t interface_index = 0;
    addressing::Route route;
};

class Netlink {
public:
    Netlink();

    std::vector<KernelLink> links();
    // IPv4, then IPv6, link-local ones last; otherwise in the kernel's order.
    std::vector<addressing::Address> addresses();
    // The unicast routes of the main table, one for each next hop.
    std::vector<KernelRoute> routes();

private:
    std::unique_ptr<nl_sock, void (*)(nl_sock*)> socket_;
};

// A descriptor that gets a message whenever any of the above changes.
Fd watch_netlink();
void drain_netlink(const Fd& watch);

}  // namespace uroce::net
