#include "net/socket_filter.hpp"

#include <linux/filter.h>
#include <netinet/in.h>
#include <netinet/udp.h>
#include <pcap/pcap.h>
#include <sys/socket.h>

#include <memory>

#include "base/error.hpp"
#include "wire/packet.hpp"

namespace uroce::net {
namespace {

void attach(const Fd& socket, const sock_fprog& program) {
    check(::setsockopt(socket.get(), SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof program),
          "attach a socket filter");
}

void enable(const Fd& socket, int level, int option) {
    const int on = 1;
    check(::setsockopt(socket.get(), level, option, &on, sizeof on), "set up a UDP socket");
}

template <class Address>
int bind_to(const Fd& socket, const Address& address) {
    return ::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address);
}

}  // namespace

void attach_filter(const Fd& socket, const char* expression) {
    const std::unique_ptr<pcap_t, void (*)(pcap_t*)> compiler(
        pcap_open_dead(DLT_EN10MB, UINT16_MAX), pcap_close);
    bpf_program program{};
    if (pcap_compile(compiler.get(), &program, expression, 1, PCAP_NETMASK_UNKNOWN) < 0)
        fail(EINVAL, "compile the filter \"{}\": {}", expression, pcap_geterr(compiler.get()));
    const std::unique_ptr<bpf_program, void (*)(bpf_program*)> owner(&program, pcap_freecode);
    attach(socket, {static_cast<uint16_t>(program.bf_len),
                    reinterpret_cast<sock_filter*>(program.bf_insns)});
}

Fd silence_roce_port(int family) {
    Fd socket(::socket(family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    if (!socket && errno == EAFNOSUPPORT) return {};
    check(socket.get(), "open a UDP socket");
    sock_filter drop = BPF_STMT(BPF_RET | BPF_K, 0);
    attach(socket, {1, &drop});
    enable(socket, SOL_SOCKET, SO_REUSEADDR);  // for the devices on other interfaces

    const uint16_t port = htons(wire::kRoceUdpPort);
    int result = 0;
    if (family == AF_INET6) {
        enable(socket, IPPROTO_IPV6, IPV6_V6ONLY);
        enable(socket, IPPROTO_UDP, UDP_NO_CHECK6_RX);  // or the kernel logs RoCE's zero checksums
        result = bind_to(socket, sockaddr_in6{.sin6_family = AF_INET6, .sin6_port = port});
    } else {
        result = bind_to(socket, sockaddr_in{.sin_family = AF_INET, .sin_port = port});
    }
    // Whoever holds the port, such as Soft-RoCE on another interface, keeps the kernel quiet too.
    if (result < 0 && errno == EADDRINUSE) return {};
    check(result, "bind UDP port 4791");
    return socket;
}

}  // namespace uroce::net
