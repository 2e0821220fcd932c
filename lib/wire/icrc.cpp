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
    VariantBits head = variant;
    const size_t head_size = std::min(covered.size(), head.size());
    for (size_t at = 0; at < head_size; at += sizeof(uint32_t))
        store_raw(&head[at], load_raw<uint32_t>(&covered[at]) | load_raw<uint32_t>(&head[at]));
    const uint32_t crc = crc32_gzip_refl(~kIcrcSeed, head.data(), head_size);
    const Bytes rest = covered.subspan(head_size);
    return rest.empty() ? crc : crc32_gzip_refl(crc, rest.data(), rest.size());
}

uint32_t compute_icrc(Bytes datagram, NetworkType network) {
    return fastest_kernel(datagram.first(datagram.size() - kIcrcSize),
                          kVariantBits[std::to_underlying(network)]);
}

uint32_t as_in_soft_roce(uint32_t icrc, Bytes datagram, NetworkType network) {
    const Bytes transport = datagram.subspan(network_size(network));
    if (Opcode(transport[0]) != opcode(Service::rc, Operation::flush)) return icrc;
    return crc32_gzip_refl(icrc, transport.data(), transport.size() - kIcrcSize);
}

void OutgoingFrame::append_icrc(bool for_soft_roce) const {
    uint32_t icrc = compute_icrc(datagram, network);
    if (for_soft_roce) icrc = as_in_soft_roce(icrc, datagram, network);
    store_raw<uint32_t>(datagram.last(kIcrcSize).data(), htole32(icrc));
}

}  // namespace uroce::wire
