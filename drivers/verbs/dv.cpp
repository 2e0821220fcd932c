// What uroce/dv.h calls.
#include "verbs/cq.hpp"

namespace uroce::verbs {

extern "C" {
[[gnu::visibility("default")]] extern const urocedv_ops urocedv_ops_1{
    .poll_cq = [](ibv_cq* cq, int count, ibv_wc* completions,
                  urocedv_wc_info* info) { return ours<Cq>(cq).poll(count, completions, info); },
    .wc_read_info = [](ibv_cq_ex* cq,
                       urocedv_wc_info* info) { read_arrival(ours<Cq>(cq).current, *info); },
    .query_gid =
        [](ibv_context* context, uint32_t index, urocedv_gid_info* info) {
            return status_of([&] {
                const abi::QueryGids::Entry gid = Context::of(context).gid(1, index);
                if (gid.entry.port_num == 0) fail(ENODATA, "the entry is empty");
                std::memcpy(info->smac, gid.mac, sizeof info->smac);
                info->vlan_id = gid.vlan;
            });
        },
    .query_ah = [](ibv_ah* ah, ibv_ah_attr* attributes) { *attributes = ours<Ah>(ah).attributes; },
};
}

}  // namespace uroce::verbs
