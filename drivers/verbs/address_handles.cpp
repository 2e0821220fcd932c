#include <algorithm>

#include "verbs/objects.hpp"
#include "wire/ecn.hpp"
#include "wire/packet.hpp"

namespace uroce::verbs {
namespace {

// The 40 bytes before a datagram. An IPv4 header fills their second half, after zeroes.
wire::Envelope read_header(Context& context, const ibv_grh& grh) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(&grh);
    const uint8_t* ipv4 = bytes + wire::kGrhSize - wire::kIpv4Size;
    if (bytes[0] >> 4 == 6)
        return {.network = grh.next_hdr == wire::kProtocolBth ? wire::NetworkType::grh
                                                              : wire::NetworkType::ipv6,
                .source = wire::Gid::from_bytes(grh.sgid.raw),
                .destination = wire::Gid::from_bytes(grh.dgid.raw),
                .traffic_class = static_cast<uint8_t>(wire::load32(bytes) >> 20),
                .flow_label = wire::load32(bytes) & wire::kFlowLabelMask};
    if (ipv4[0] >> 4 != 4)
        context.reject(EINVAL, "ibv_init_ah_from_wc: the buffer starts with no network header");
    return {.network = wire::NetworkType::ipv4,
            .source = wire::Gid::from_ipv4(ipv4 + 12),
            .destination = wire::Gid::from_ipv4(ipv4 + 16),
            .traffic_class = ipv4[1]};
}

// One address can be on several VLANs, so the completion's own word on the GID comes first.
uint8_t reply_gid(Context& context, const wire::Envelope& arrived, uint8_t arrival_index) {
    const auto table = context.gids();
    const auto fits = [&](const abi::QueryGids::Entry& gid) {
        return wire::Gid::from_bytes(gid.entry.gid.raw) == arrived.destination &&
               (gid.entry.gid_type == IBV_GID_TYPE_ROCE_V1) ==
                   (arrived.network == wire::NetworkType::grh);
    };
    if (arrived.destination.is_multicast() || fits(table->entries[arrival_index]))
        return arrival_index;
    const auto* found = std::ranges::find_if(table->entries, fits);
    if (found == std::end(table->entries))
        context.reject(ENOENT, "ibv_init_ah_from_wc: the device has no GID {}",
                       arrived.destination.to_string());
    return found->entry.gid_index;
}

}  // namespace

UROCE_VERB ibv_ah* ibv_create_ah(ibv_pd* pd, ibv_ah_attr* attributes) {
    return pointer_from([&]() -> ibv_ah* {
        const auto reply = Context::of(pd->context).call(abi::CreateAh{pd->handle, *attributes});
        return new Ah{{pd->context, pd, reply.handle}, reply.key, *attributes};
    });
}

UROCE_VERB int ibv_destroy_ah(ibv_ah* verbs) {
    return status_of([&] {
        Context::of(verbs->context).destroy(verbs->handle);
        delete &ours<Ah>(verbs);
    });
}

// The completion's `sl` is the header's type, so it does not become the reply's priority.
UROCE_VERB int ibv_init_ah_from_wc(ibv_context* verbs, uint8_t port, ibv_wc* completion,
                                   ibv_grh* grh, ibv_ah_attr* attributes) {
    const int error = status_of([&] {
        Context& context = Context::of(verbs);
        if (!(completion->wc_flags & IBV_WC_GRH))
            context.reject(EINVAL, "ibv_init_ah_from_wc: the completion is not a datagram's");
        const wire::Envelope arrived = read_header(context, *grh);
        *attributes = {
            .grh = {.flow_label = arrived.flow_label,
                    .sgid_index = reply_gid(context, arrived, completion->dlid_path_bits),
                    .hop_limit = arrived.hop_limit,
                    .traffic_class = wire::with_ecn(arrived.traffic_class, wire::Ecn::not_capable)},
            .is_global = 1,
            .port_num = port};
        wire::store_raw(attributes->grh.dgid.raw, arrived.source);
    });
    return error ? -1 : 0;
}

UROCE_VERB ibv_ah* ibv_create_ah_from_wc(ibv_pd* pd, ibv_wc* completion, ibv_grh* grh,
                                         uint8_t port) {
    ibv_ah_attr attributes{};
    if (ibv_init_ah_from_wc(pd->context, port, completion, grh, &attributes) != 0) return nullptr;
    return ibv_create_ah(pd, &attributes);
}

}  // namespace uroce::verbs
