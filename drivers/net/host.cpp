#include "net/host.hpp"

#include <net/if.h>

#include <algorithm>
#include <set>

#include "addressing/ip.hpp"
#include "net/netlink.hpp"

namespace uroce::net {

std::vector<addressing::Address> host_addresses(size_t limit) {
    Netlink kernel;
    std::set<uint32_t> up;
    for (const KernelLink& link : kernel.links())
        if (link.up) up.insert(link.index);

    std::vector<addressing::Address> addresses;
    std::set<wire::Gid> seen;
    for (const addressing::Address& address : kernel.addresses())
        if (up.contains(address.interface_index) && !addressing::is_loopback(address.ip) &&
            seen.insert(address.ip).second)
            addresses.push_back(address);

    if (addresses.empty() || !addresses.front().ip.is_ipv4())
        addresses.insert(addresses.begin(), {.ip = *wire::Gid::parse("127.0.0.1"),
                                             .prefix_length = 8,
                                             .interface_index = ::if_nametoindex("lo")});
    addresses.resize(std::min(addresses.size(), limit));
    return addresses;
}

}  // namespace uroce::net
