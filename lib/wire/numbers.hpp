// The transport's numbers, each a type of its own.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/time.hpp"

namespace uroce::wire {

inline constexpr uint32_t kMask24 = 0xffffff;

// A packet sequence number: 24 bits that wrap.
class Psn {
public:
    static constexpr uint32_t kHalfRange = 1U << 23;

    constexpr Psn() = default;
    constexpr explicit Psn(uint32_t value) : value_(value & kMask24) {}

    constexpr uint32_t value() const { return value_; }
    constexpr Psn operator+(uint32_t packets) const { return Psn(value_ + packets); }
    constexpr Psn operator-(uint32_t packets) const { return Psn(value_ - packets); }
    // How many packets lie from `earlier` up to this one.
    constexpr uint32_t since(Psn earlier) const { return (value_ - earlier.value_) & kMask24; }
    // True for the 2^23 values behind `other`.
    constexpr bool before(Psn other) const { return since(other) >= kHalfRange; }
    constexpr bool operator==(const Psn&) const = default;

private:
    uint32_t value_ = 0;
};

enum class Qpn : uint32_t { gsi = 1, multicast = kMask24 };

constexpr uint32_t value(Qpn qpn) { return static_cast<uint32_t>(qpn); }

// A path MTU, which counts payload alone. Its code is that of ibv_mtu and of CM messages.
class Mtu {
public:
    static constexpr uint32_t kLargest = 4096;
    static constexpr uint32_t kHeaderAllowance = 96;

    constexpr Mtu() = default;
    constexpr explicit Mtu(unsigned code) : code_(code) {}
    static constexpr Mtu for_ethernet(uint32_t ethernet_mtu) {
        unsigned code = 5;
        while (code > 1 && Mtu(code).bytes() + kHeaderAllowance > ethernet_mtu) --code;
        return Mtu(code);
    }

    constexpr unsigned code() const { return code_; }
    constexpr uint32_t bytes() const { return 128U << code_; }
    // Even an empty message takes a packet.
    constexpr uint32_t packets(uint32_t length) const {
        return length == 0 ? 1 : ((length - 1) >> (7 + code_)) + 1;
    }
    constexpr bool operator==(const Mtu&) const = default;

private:
    uint8_t code_ = 1;
};

inline constexpr uint16_t kDefaultPkey = 0xffff;
// Ours is a full member's, so a limited member's matches too.
constexpr bool matches_default_pkey(uint16_t pkey) { return (pkey | 0x8000) == kDefaultPkey; }
inline constexpr uint32_t kGsiQkey = 0x80010000;
inline constexpr uint32_t kMaxMessage = 1U << 31;

// ACK and CM timeouts.
constexpr Duration timeout_from_code(unsigned code) { return Duration(4096LL << code); }

// From 20 us on, the delays are the powers of two and the points halfway between them.
constexpr Duration rnr_delay_from_code(unsigned code) {
    if (code == 1) return std::chrono::microseconds(10);
    if (code == 0) code = 32;
    return std::chrono::microseconds((code % 2 ? 15LL : 10LL) << (code / 2));
}

inline constexpr uint32_t kFlowLabelMask = 0xfffff;

constexpr uint16_t udp_port_from_flow_label(uint32_t label) {
    return 0xc000 | ((label & 0x3fff) ^ ((label & kFlowLabelMask) >> 14));
}

// The same at both ends of a connection.
constexpr uint32_t flow_label_from_qpns(Qpn a, Qpn b) {
    uint64_t product = uint64_t{value(a)} * value(b);
    product ^= product >> 20;
    product ^= product >> 40;
    return product & kFlowLabelMask;
}

}  // namespace uroce::wire
