#include "wire/icrc.hpp"

#include <isa-l/crc.h>

#include <algorithm>

#include "wire/icrc_kernels.hpp"

namespace uroce::wire {
namespace {

alignas(sizeof(VariantBits)) constexpr std::array kVariantBits{variant_bits(NetworkType::grh),
                                                               variant_bits(NetworkType::ipv6),
                                                               variant_bits(NetworkType::ipv4)};

const IcrcKernel fastest_kernel = [] {
    const std::vector<IcrcKernel> kernels = vector_icrc_kernels();
    return kernels.empty() ? portable_icrc : kernels.front();
}();

}  // namespace

uint32_t portable_icrc(Bytes covered, const VariantBits& variant) {
    VariantBits head;
    const size_t head_size = std::min(covered.size(), head.size());
    for (size_t at = 0; at < head_size; at += sizeof(uint32_t))
        store_raw(&head[at], load_raw<uint32_t>(&covered[at]) | load_raw<uint32_t>(&variant[at]));
    const uint32_t crc = crc32_gzip_refl(~kIcrcSeed, head.data(), head_size);
    const Bytes rest = covered.subspan(head_size);
    return rest.empty() ? crc : crc32_gzip_refl(crc, rest.data(), rest.size());
}

uint32_t compute_icrc(Bytes datagram, NetworkType network) {
    return fastest_kernel(datagram.first(datagram.size() - kIcrcSize),
                          kVariantBits[static_cast<size_t>(network)]);
}

void OutgoingFrame::append_icrc() const {
    store_raw<uint32_t>(datagram.last(kIcrcSize).data(), htole32(compute_icrc(datagram, network)));
}

}  // namespace uroce::wire
