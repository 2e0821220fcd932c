// getifaddrs also lists the addresses that only a device has. libfabric looks for them there.
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>

#include <filesystem>
#include <fstream>
#include <string>
#include <utility>

#include "base/text.hpp"
#include "preload/daemon.hpp"
#include "shim/interpose.hpp"
#include "shim/saved_errno.hpp"
#include "shim/uncancellable.hpp"
#include "wire/address.hpp"

namespace uroce::preload {
namespace {

namespace fs = std::filesystem;

union SocketAddress {
    sockaddr any;
    sockaddr_in v4;
    sockaddr_in6 v6;
};

// One allocation. The C library's entries never point `ifa_data` at themselves, and ours do.
struct Entry {
    ifaddrs link;
    SocketAddress address;
    SocketAddress netmask;
    char name[IFNAMSIZ];
};

bool is_ours(const ifaddrs* entry) { return entry->ifa_data == entry; }

SocketAddress socket_address(const wire::Gid& ip, bool ipv4) {
    SocketAddress address{.v6 = {}};
    address.any.sa_family = ipv4 ? AF_INET : AF_INET6;
    if (ipv4)
        std::memcpy(&address.v4.sin_addr, ip.ipv4(), sizeof address.v4.sin_addr);
    else
        std::memcpy(&address.v6.sin6_addr, ip.bytes.data(), sizeof address.v6.sin6_addr);
    return address;
}

bool has_address(const ifaddrs& entry, const wire::Gid& ip) {
    const auto* address = reinterpret_cast<const SocketAddress*>(entry.ifa_addr);
    if (!address) return false;
    if (address->any.sa_family == AF_INET) return wire::Gid::from_ipv4(&address->v4.sin_addr) == ip;
    return address->any.sa_family == AF_INET6 &&
           wire::Gid::from_bytes(&address->v6.sin6_addr) == ip;
}

// Adds to the end, so that a program that takes the first address still gets the kernel's.
void add_if_absent(ifaddrs** list, const wire::Gid& ip, const std::string& name) {
    for (; *list; list = &(*list)->ifa_next)
        if (has_address(**list, ip)) return;

    // The kernel has no route to the rest of the subnet, so the mask covers the host alone.
    wire::Gid mask;
    mask.bytes.fill(0xff);
    auto* entry = new Entry{.address = socket_address(ip, ip.is_ipv4()),
                            .netmask = socket_address(mask, ip.is_ipv4())};
    set_text(entry->name, name);
    entry->link = {.ifa_name = entry->name,
                   .ifa_flags = IFF_UP | IFF_RUNNING,
                   .ifa_addr = &entry->address.any,
                   .ifa_netmask = &entry->netmask.any,
                   .ifa_data = entry};
    *list = &entry->link;
}

std::string first_line(const fs::path& path) {
    std::string line;
    std::getline(std::ifstream(path), line);
    return line;
}

void add_device_addresses(ifaddrs** list) {
    const std::string view = sysfs_view();
    if (view.empty()) return;
    for (const fs::path& device : fs::directory_iterator(view + "/class/infiniband")) {
        const fs::path port = device / "ports/1";
        for (const fs::path& netdev : fs::directory_iterator(port / "gid_attrs/ndevs")) {
            const auto ip = wire::Gid::parse(first_line(port / "gids" / netdev.filename()));
            if (ip && *ip != wire::Gid{} && !ip->is_link_local())
                add_if_absent(list, *ip, first_line(netdev));
        }
    }
}

}  // namespace

UROCE_INTERPOSE(int, getifaddrs, (ifaddrs * *list)) {
    if (const int result = next_getifaddrs(list)) return result;
    const shim::Uncancellable uncancellable;
    const shim::SavedErrno saved_errno;
    try {
        add_device_addresses(list);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the kernel's list stands
    }
    return 0;
}

UROCE_INTERPOSE(void, freeifaddrs, (ifaddrs * list)) {
    for (ifaddrs** link = &list; *link;) {
        if (is_ours(*link))
            delete reinterpret_cast<Entry*>(std::exchange(*link, (*link)->ifa_next));
        else
            link = &(*link)->ifa_next;
    }
    next_freeifaddrs(list);
}

}  // namespace uroce::preload
