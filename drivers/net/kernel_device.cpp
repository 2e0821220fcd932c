#include "net/kernel_device.hpp"

#include <linux/ethtool.h>
#include <linux/if_packet.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "base/error.hpp"

namespace uroce::net {

Fd open_packet_socket() {
    const int socket = ::socket(AF_PACKET, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (socket < 0 && errno == EPERM)
        fail(EPERM,
             "using a kernel interface needs CAP_NET_RAW: run as root, or inside `unshare -Urn`");
    return Fd(check(socket, "open a packet socket"));
}

KernelDevice::KernelDevice(uint32_t index) : index_(index), socket_(open_packet_socket()) {}

// The name is looked up each time, because an interface can be renamed.
bool KernelDevice::query(unsigned long command, ifreq& request) const {
    ifreq named{};
    named.ifr_ifindex = static_cast<int>(index_);
    if (::ioctl(socket_.get(), SIOCGIFNAME, &named) < 0) return false;
    std::memcpy(request.ifr_name, named.ifr_name, sizeof request.ifr_name);
    return ::ioctl(socket_.get(), command, &request) == 0;
}

wire::Mac KernelDevice::mac() const {
    wire::Mac mac;
    if (ifreq request{}; query(SIOCGIFHWADDR, request))
        std::memcpy(mac.bytes.data(), request.ifr_hwaddr.sa_data, mac.bytes.size());
    return mac;
}

uint32_t KernelDevice::mtu() const {
    ifreq request{};
    return query(SIOCGIFMTU, request) ? request.ifr_mtu : 0;
}

worker::Port::Link KernelDevice::link() const {
    ifreq request{};
    if (!query(SIOCGIFFLAGS, request) || !(request.ifr_flags & IFF_RUNNING)) return {};

    ethtool_cmd settings{.cmd = ETHTOOL_GSET};
    request.ifr_data = reinterpret_cast<char*>(&settings);
    const uint32_t speed = query(SIOCETHTOOL, request) ? ethtool_cmd_speed(&settings) : 0;
    return {.up = true, .megabits = speed == static_cast<uint32_t>(SPEED_UNKNOWN) ? 0 : speed};
}

bool KernelDevice::change_membership(int option, wire::Mac mac) const {
    packet_mreq request{
        .mr_ifindex = static_cast<int>(index_),
        .mr_type = static_cast<uint16_t>(mac.is_group() ? PACKET_MR_MULTICAST : PACKET_MR_UNICAST),
        .mr_alen = sizeof mac.bytes,
    };
    std::memcpy(request.mr_address, mac.bytes.data(), mac.bytes.size());
    return ::setsockopt(socket_.get(), SOL_PACKET, option, &request, sizeof request) == 0;
}

void KernelDevice::accept(std::span<const wire::Mac> macs) {
    std::set<wire::Mac> wanted(macs.begin(), macs.end());
    // Any further unicast MAC makes an interface without a filter table promiscuous.
    wanted.erase(mac());
    std::erase_if(accepted_, [&](wire::Mac mac) {
        return !wanted.contains(mac) && change_membership(PACKET_DROP_MEMBERSHIP, mac);
    });
    for (const wire::Mac mac : wanted)
        if (!accepted_.contains(mac) && change_membership(PACKET_ADD_MEMBERSHIP, mac))
            accepted_.insert(mac);
}

}  // namespace uroce::net
