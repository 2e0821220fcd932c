// Ethernet and IP addressing as values.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>

#include "wire/bytes.hpp"

namespace uroce::wire {

struct Mac {
    std::array<uint8_t, 6> bytes{};

    static std::optional<Mac> parse(std::string_view text);
    // In two parts: going through a wider variable in memory would stall the processor.
    static Mac from_integer(uint64_t value) {
        Mac mac;
        store_raw(mac.bytes.data(), static_cast<uint32_t>(value));
        store_raw(&mac.bytes[4], static_cast<uint16_t>(value >> 32));
        return mac;
    }
    uint64_t to_integer() const {
        return load_raw<uint32_t>(bytes.data()) | uint64_t{load_raw<uint16_t>(&bytes[4])} << 32;
    }
    bool is_group() const { return bytes[0] & 1; }
    std::string to_string() const;
    auto operator<=>(const Mac&) const = default;
};

inline constexpr Mac kBroadcastMac{{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}};

// A GID is an IPv6 address, or an IPv4 address as ::ffff:a.b.c.d.
struct Gid {
    std::array<uint8_t, 16> bytes{};

    static std::optional<Gid> parse(std::string_view text);
    static Gid link_local(Mac mac);
    static Gid from_bytes(const void* address) {
        Gid gid;
        std::memcpy(gid.bytes.data(), address, sizeof gid.bytes);
        return gid;
    }
    static Gid from_ipv4(const void* address) {
        Gid gid{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff}};
        std::memcpy(&gid.bytes[12], address, 4);
        return gid;
    }
    const uint8_t* ipv4() const { return &bytes[12]; }
    bool is_ipv4() const { return *this == from_ipv4(ipv4()); }
    bool is_link_local() const { return bytes[0] == 0xfe && (bytes[1] & 0xc0) == 0x80; }
    bool is_multicast() const { return bytes[0] == 0xff || (is_ipv4() && bytes[12] >> 4 == 0xe); }
    std::string to_string() const;

    bool operator==(const Gid& other) const {
        return std::memcmp(bytes.data(), other.bytes.data(), sizeof bytes) == 0;
    }
    auto operator<=>(const Gid&) const = default;
};

class VlanId {
public:
    static constexpr uint16_t kUntagged = 0xffff;
    static constexpr uint16_t kHighest = 4094;

    constexpr VlanId() = default;
    // Id 0 carries only a priority, so it counts as untagged, like any value past 12 bits.
    constexpr explicit VlanId(uint32_t id) : id_(id == 0 || id > 0xfff ? kUntagged : id) {}
    constexpr bool tagged() const { return id_ != kUntagged; }
    constexpr uint16_t value() const { return id_; }
    auto operator<=>(const VlanId&) const = default;

private:
    uint16_t id_ = kUntagged;
};

enum class RoceType : uint8_t { v1, v2 };

// What follows the Ethernet header. The values are those of a ConnectX completion.
enum class NetworkType : uint8_t { grh, ipv6, ipv4 };

inline NetworkType network_type(const Gid& source, RoceType type) {
    if (type == RoceType::v1) return NetworkType::grh;
    return source.is_ipv4() ? NetworkType::ipv4 : NetworkType::ipv6;
}

}  // namespace uroce::wire
