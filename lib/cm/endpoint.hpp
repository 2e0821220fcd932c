// A socket address as a value.
#pragma once

#include <netinet/in.h>

#include <cstdint>
#include <string>

#include "wire/address.hpp"

namespace uroce::cm {

struct Endpoint {
    sa_family_t family = AF_UNSPEC;
    wire::Gid ip;
    uint16_t port = 0;
    uint32_t flow_label = 0;
    uint32_t scope = 0;  // the interface of a link-local address

    // The structure may hold a sockaddr_in. Throws EINVAL.
    static Endpoint from(const sockaddr_in6& address);
    static Endpoint at(const wire::Gid& ip, uint16_t port);
    static Endpoint wildcard(sa_family_t family);
    sockaddr_in6 to_sockaddr() const;
    std::string to_string() const;

    bool is_wildcard() const;
    bool is_loopback() const;
    // Wildcard and loopback addresses belong to no device.
    bool is_deviceless() const { return is_wildcard() || is_loopback(); }
};

wire::Gid loopback_like(const wire::Gid& address);

}  // namespace uroce::cm
