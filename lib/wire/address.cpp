#include "wire/address.hpp"

#include <arpa/inet.h>
#include <fmt/core.h>

#include <charconv>

namespace uroce::wire {

std::optional<Mac> Mac::parse(std::string_view text) {
    Mac mac;
    if (text.size() != 17) return std::nullopt;
    for (size_t i = 0; i < mac.bytes.size(); ++i) {
        const char* digits = &text[3 * i];
        if (i > 0 && digits[-1] != ':' && digits[-1] != '-') return std::nullopt;
        if (std::from_chars(digits, digits + 2, mac.bytes[i], 16).ptr != digits + 2)
            return std::nullopt;
    }
    return mac;
}

std::string Mac::to_string() const {
    return fmt::format("{:02x}:{:02x}:{:02x}:{:02x}:{:02x}:{:02x}", bytes[0], bytes[1], bytes[2],
                       bytes[3], bytes[4], bytes[5]);
}

std::optional<Gid> Gid::parse(std::string_view text) {
    const std::string terminated(text);
    Gid gid;
    if (inet_pton(AF_INET, terminated.c_str(), gid.bytes.data()) == 1)
        return from_ipv4(gid.bytes.data());
    if (inet_pton(AF_INET6, terminated.c_str(), gid.bytes.data()) == 1) return gid;
    return std::nullopt;
}

Gid Gid::link_local(Mac mac) {
    const auto& m = mac.bytes;
    return {{0xfe, 0x80, 0, 0, 0, 0, 0, 0, static_cast<uint8_t>(m[0] ^ 2), m[1], m[2], 0xff, 0xfe,
             m[3], m[4], m[5]}};
}

std::string Gid::to_string() const {
    char text[INET6_ADDRSTRLEN];
    return is_ipv4() ? inet_ntop(AF_INET, ipv4(), text, sizeof text)
                     : inet_ntop(AF_INET6, bytes.data(), text, sizeof text);
}

}  // namespace uroce::wire
