// What a device, its port and its GIDs are.
#include <algorithm>

#include "verbs/context.hpp"
#include "wire/address.hpp"
#include "wire/numbers.hpp"

#undef ibv_query_port

namespace uroce::verbs {
namespace {

// The program's structure may be from an older or a newer verbs.h.
template <class T>
void copy_sized(void* to, size_t size, const T& from) {
    std::memset(to, 0, size);
    std::memcpy(to, &from, std::min(size, sizeof from));
}

bool is_empty(const ibv_gid_entry& entry) { return entry.port_num == 0; }

int query_device(ibv_context* verbs, const ibv_query_device_ex_input* input,
                 ibv_device_attr_ex* attributes, size_t size) {
    Context& context = Context::of(verbs);
    if (input && input->comp_mask)
        return context.fail_verb(EINVAL, "ibv_query_device_ex: comp_mask is not 0");
    return status_of([&] { copy_sized(attributes, size, context.call(abi::QueryDevice{})); });
}

int query_port(ibv_context* verbs, uint8_t port, ibv_port_attr* attributes, size_t size) {
    Context& context = Context::of(verbs);
    if (port != 1)
        return context.fail_verb(EINVAL, "ibv_query_port: port_num is {}; the only port is 1",
                                 port);
    return status_of([&] { copy_sized(attributes, size, context.call(abi::QueryPort{})); });
}

int query_clock(ibv_context* verbs, ibv_values_ex* values) {
    if (values->comp_mask & ~IBV_VALUES_MASK_RAW_CLOCK)
        return Context::of(verbs).fail_verb(EINVAL, "ibv_query_rt_values_ex: comp_mask is unknown");
    // As on a ConnectX, the ticks are all in tv_nsec.
    values->raw_clock = {0, Clock::now().time_since_epoch().count()};
    return 0;
}

}  // namespace

void add_query_ops(Context& context) {
    context.query_device_ex = query_device;
    context.query_port = query_port;
    context.query_rt_values = query_clock;
}

UROCE_VERB int ibv_query_device(ibv_context* context, ibv_device_attr* attributes) {
    return query_device(context, nullptr, reinterpret_cast<ibv_device_attr_ex*>(attributes),
                        sizeof *attributes);
}

UROCE_VERB int ibv_query_port(ibv_context* context, uint8_t port,
                              _compat_ibv_port_attr* attributes) {
    return query_port(context, port, reinterpret_cast<ibv_port_attr*>(attributes),
                      offsetof(ibv_port_attr, port_cap_flags2));
}

UROCE_VERB int ibv_query_gid(ibv_context* context, uint8_t port, int index, ibv_gid* gid) {
    return status_of([&] { *gid = Context::of(context).gid(port, index).entry.gid; }) ? -1 : 0;
}

// Private to rdma-core, whose own tools call it. Unlike ibv_gid_type, 1 here is RoCE v2.
UROCE_VERB int ibv_query_gid_type(ibv_context* context, uint8_t port, unsigned index, int* type) {
    const int error = status_of([&] {
        *type = Context::of(context).gid(port, index).entry.gid_type == IBV_GID_TYPE_ROCE_V2;
    });
    return error ? -1 : 0;
}

UROCE_VERB int _ibv_query_gid_ex(ibv_context* verbs, uint32_t port, uint32_t index,
                                 ibv_gid_entry* out, uint32_t flags, size_t size) {
    return status_of([&] {
        Context& context = Context::of(verbs);
        if (flags) context.reject(EINVAL, "ibv_query_gid_ex: flags are not 0");
        const ibv_gid_entry entry = context.gid(port, index).entry;
        if (is_empty(entry)) fail(ENODATA, "the entry is empty");
        copy_sized(out, size, entry);
    });
}

UROCE_VERB ssize_t _ibv_query_gid_table(ibv_context* verbs, ibv_gid_entry* out, size_t room,
                                        uint32_t flags, size_t size) {
    size_t count = 0;
    const int error = status_of([&] {
        Context& context = Context::of(verbs);
        if (flags) context.reject(EINVAL, "ibv_query_gid_table: flags are not 0");
        const auto table = context.gids();
        for (const abi::QueryGids::Entry& gid : table->entries) {
            if (is_empty(gid.entry)) continue;
            if (count == room)
                context.reject(EINVAL, "ibv_query_gid_table: there are more than {} GIDs", room);
            copy_sized(reinterpret_cast<char*>(out) + count++ * size, size, gid.entry);
        }
    });
    return error ? -error : static_cast<ssize_t>(count);
}

UROCE_VERB int ibv_query_pkey(ibv_context* context, uint8_t port, int index, __be16* pkey) {
    if (port == 1 && index == 0) {
        *pkey = wire::kDefaultPkey;
        return 0;
    }
    Context::of(context).fail_verb(EINVAL, "ibv_query_pkey: there is only index 0 of port 1");
    return -1;
}

UROCE_VERB int ibv_get_pkey_index(ibv_context* /*context*/, uint8_t port, __be16 pkey) {
    if (port == 1 && pkey == wire::kDefaultPkey) return 0;
    errno = ENOENT;
    return -1;
}

}  // namespace uroce::verbs
