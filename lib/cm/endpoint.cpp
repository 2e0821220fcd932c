#include "cm/endpoint.hpp"

#include "addressing/ip.hpp"
#include "base/error.hpp"
#include "wire/numbers.hpp"

namespace uroce::cm {

Endpoint Endpoint::from(const sockaddr_in6& address) {
    if (address.sin6_family == AF_INET6) {
        return {AF_INET6, wire::Gid::from_bytes(&address.sin6_addr), ntohs(address.sin6_port),
                ntohl(address.sin6_flowinfo) & wire::kFlowLabelMask, address.sin6_scope_id};
    }
    if (address.sin6_family != AF_INET)
        fail(EINVAL, "address family {} is neither IPv4 nor IPv6", address.sin6_family);
    sockaddr_in v4;
    std::memcpy(&v4, &address, sizeof v4);
    return at(wire::Gid::from_ipv4(&v4.sin_addr), ntohs(v4.sin_port));
}

Endpoint Endpoint::at(const wire::Gid& ip, uint16_t port) {
    return {static_cast<sa_family_t>(ip.is_ipv4() ? AF_INET : AF_INET6), ip, port};
}

Endpoint Endpoint::wildcard(sa_family_t family) { return from({.sin6_family = family}); }

sockaddr_in6 Endpoint::to_sockaddr() const {
    sockaddr_in6 address{.sin6_family = family, .sin6_port = htons(port)};
    if (family == AF_INET) {
        std::memcpy(reinterpret_cast<char*>(&address) + offsetof(sockaddr_in, sin_addr), ip.ipv4(),
                    sizeof(in_addr));
    } else {
        address.sin6_flowinfo = htonl(flow_label);
        std::memcpy(&address.sin6_addr, ip.bytes.data(), sizeof address.sin6_addr);
        address.sin6_scope_id = scope;
    }
    return address;
}

std::string Endpoint::to_string() const {
    return ip.is_ipv4() ? fmt::format("{}:{}", ip.to_string(), port)
                        : fmt::format("[{}]:{}", ip.to_string(), port);
}

bool Endpoint::is_wildcard() const { return addressing::is_unspecified(ip); }
bool Endpoint::is_loopback() const { return addressing::is_loopback(ip); }

wire::Gid loopback_like(const wire::Gid& address) {
    return *wire::Gid::parse(address.is_ipv4() ? "127.0.0.1" : "::1");
}

}  // namespace uroce::cm
