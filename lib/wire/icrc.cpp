#include "wire/icrc.hpp"

#include <isa-l/crc.h>

#include <algorithm>
#include <initializer_list>

namespace uroce::wire {
namespace {

// The CRC of the eight 0xff bytes that stand in for InfiniBand's local route header.
constexpr uint32_t kSeed = ~0xdebb20e3U;

// Covers every variable field. A multiple of 16, which is what the CRC folds fastest.
constexpr size_t kMaskedSize = 64;
// A datagram up to this size is copied whole, which costs less than a second call.
constexpr size_t kHeadSize = 128;
using Head = std::array<uint8_t, kHeadSize>;

// The bits that routers and switches may change, which count as ones.
constexpr Head variable_bits(NetworkType network) {
    Head mask{};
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

constexpr std::array kMasks{variable_bits(NetworkType::grh), variable_bits(NetworkType::ipv6),
                            variable_bits(NetworkType::ipv4)};

using Block [[gnu::vector_size(16)]] = uint8_t;

template <class Word>
void copy_masked(uint8_t* to, const uint8_t* from, const uint8_t* mask) {
    store_raw<Word>(to, load_raw<Word>(from) | load_raw<Word>(mask));
}

}  // namespace

uint32_t compute_icrc(Bytes datagram, NetworkType network) {
    const size_t covered = datagram.size() - kIcrcSize;
    const size_t head_size = covered <= kHeadSize ? covered : kMaskedSize;
    const Head& mask = kMasks[static_cast<size_t>(network)];

    // Block by block, so that each of the CRC's loads finds one whole store.
    alignas(kHeadSize) Head head;
    size_t at = 0;
    for (; at + sizeof(Block) <= head_size; at += sizeof(Block))
        copy_masked<Block>(&head[at], &datagram[at], &mask[at]);
    for (; at + 4 <= head_size; at += 4) copy_masked<uint32_t>(&head[at], &datagram[at], &mask[at]);
    for (; at < head_size; ++at) head[at] = datagram[at] | mask[at];

    const uint32_t crc = crc32_gzip_refl(kSeed, head.data(), head_size);
    if (covered == head_size) return crc;
    return crc32_gzip_refl(crc, &datagram[head_size], covered - head_size);
}

void OutgoingFrame::append_icrc() const {
    store_raw<uint32_t>(datagram.last(kIcrcSize).data(), htole32(compute_icrc(datagram, network)));
}

}  // namespace uroce::wire
