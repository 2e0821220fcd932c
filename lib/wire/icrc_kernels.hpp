// The ways to compute an ICRC, and what they share.
#pragma once

#include <array>
#include <initializer_list>
#include <vector>

#include "wire/packet.hpp"

namespace uroce::wire {

// The CRC register after the eight 0xff bytes that stand in for InfiniBand's local route header.
inline constexpr uint32_t kIcrcSeed = 0xdebb20e3;

// The bits at the start of a datagram that routers and switches may change. They count as ones.
using VariantBits = std::array<uint8_t, 64>;

constexpr VariantBits variant_bits(NetworkType network) {
    VariantBits mask{};
    const auto set = [&](std::initializer_list<size_t> offsets) {
        for (const size_t offset : offsets) mask[offset] = 0xff;
    };
    const size_t bth = network_size(network);
    if (network == NetworkType::ipv4) {
        set({1, 8, 10, 11});  // TOS, TTL, checksum
    } else {
        mask[0] = 0x0f;
        set({1, 2, 3, 7});  // traffic class, flow label, hop limit
    }
    if (network != NetworkType::grh) set({bth - 2, bth - 1});  // UDP checksum
    set({bth + 4});                                            // FECN, BECN
    return mask;
}

// `covered` is a datagram without its ICRC: whole 4-byte words, up to at least the BTH's end.
using IcrcKernel = uint32_t (*)(Bytes covered, const VariantBits& variant);

// With ISA-L, which serves every processor.
uint32_t portable_icrc(Bytes covered, const VariantBits& variant);
// Our own that this processor can run, the fastest first.
std::vector<IcrcKernel> vector_icrc_kernels();

}  // namespace uroce::wire
