// Regions, windows and device memory.
#include "base/pages.hpp"
#include "verbs/mappings.hpp"
#include "verbs/memcheck.hpp"
#include "verbs/objects.hpp"

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

namespace uroce::verbs {
namespace {

struct Region : ibv_mr {
    using Base = ibv_mr;

    // After the daemon has taken this definition. It cannot fail.
    void take_effect(ibv_pd* domain, const abi::RegisterRegion& defined,
                     Registrations::Prepared prepared, Aliases aliases) {
        definition = defined;
        pd = domain;
        pd_use = use(domain);
        addr = defined.device_memory ? nullptr : reinterpret_cast<void*>(defined.address);
        length = defined.length;
        Context::of(context).registrations_if_any()->add(*this, defined, std::move(prepared),
                                                         std::move(aliases));
        if (is_pinned(defined) && (defined.access & IBV_ACCESS_LOCAL_WRITE))
            expect_daemon_to_fill(addr, length);
    }
    Aliases lose_effect(bool keeps_pages) const {
        Registrations* registered = Context::of(context).registrations_if_any();
        return registered ? registered->remove(*this, keeps_pages) : Aliases();
    }

    abi::RegisterRegion definition{};
    PdUse pd_use;
};

struct DeviceMemory : ibv_dm {
    using Base = ibv_dm;

    // 0 or the error. As on a ConnectX, copies go by whole words.
    int check_copy(uint64_t offset, size_t size) const {
        Context& owner = Context::of(context);
        if (offset > length || size > length - offset)
            return owner.fail_verb(EFAULT, "{} bytes at {} lie outside device memory of {} bytes",
                                   size, offset, length);
        if ((offset | size) % sizeof(uint32_t) == 0) return 0;
        return owner.fail_verb(
            EINVAL, "{} bytes at {} of device memory: both must be multiples of 4", size, offset);
    }

    uint8_t* bytes = nullptr;
    size_t length = 0;
};

// Also notes in the region what lies behind it, in place of what did before.
SharedPages pin(Context& context, abi::RegisterRegion& region) {
    region = {region.pd,      region.device_memory, region.access,
              region.address, region.length,        region.iova};
    if (!is_pinned(region) || region.length > ~region.address) return {};
    const bool writable = region.access & IBV_ACCESS_LOCAL_WRITE;
    if (!fault_in(region.address, region.length, writable)) {
        if (!kernel_populates_pages())
            context.reject(EFAULT,
                           "ibv_reg_mr: the kernel lacks MADV_POPULATE_READ, of Linux 5.14");
        context.reject(EFAULT, "ibv_reg_mr: the {} bytes at {:#x} are not all mapped and {}",
                       region.length, region.address, writable ? "writable" : "readable");
    }
    return MemoryMap(context.spare_maps()).examine(region);
}

// Gives RegisterRegion or ReregisterRegion.
template <class Command>
auto define(Context& context, const Command& command, const SharedPages& shared) {
    const int file = shared.file.get();
    return context.call(command, {&file, shared.file ? 1U : 0U});
}

// The region is defined by now. If the daemon has no memory for this, it follows the program's own
// mapping of those pages, as it does where the kernel makes no alias.
void move_to_aliases(Context& context, const abi::RegisterRegion& region, abi::Handle handle,
                     const Aliases& aliases) {
    if (region.alias) return;
    for (const Alias& alias : aliases)
        context.try_call(abi::AliasRegion{handle, alias.original(), alias.start()});
}

ibv_mr* register_region(ibv_pd* pd, abi::RegisterRegion definition) {
    return pointer_from([&]() -> ibv_mr* {
        Context& context = Context::of(pd->context);
        SharedPages shared = pin(context, definition);
        auto region = std::make_unique<Region>();
        auto prepared = Registrations::prepare(*region, definition);
        const abi::Keyed reply = define(context, definition, shared);
        move_to_aliases(context, definition, reply.handle, shared.aliases);
        region->context = pd->context;
        region->handle = reply.handle;
        region->lkey = region->rkey = reply.key;
        region->take_effect(pd, definition, std::move(prepared), std::move(shared.aliases));
        return region.release();
    });
}

int advise(ibv_pd* pd, ibv_advise_mr_advice advice, uint32_t flags, ibv_sge* list, uint32_t count) {
    Context& context = Context::of(pd->context);
    if (static_cast<uint32_t>(advice) > IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT)
        return context.fail_verb(EOPNOTSUPP, "ibv_advise_mr: the advice is unknown");
    if (flags & ~IBV_ADVISE_MR_FLAG_FLUSH)
        return context.fail_verb(EINVAL, "ibv_advise_mr: flags {:#x} are unknown", flags);
    return status_of([&] {
        const bool writing = advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
        for (const ibv_sge& sge : std::span(list, count)) {
            const uint64_t address = context.call(abi::Locate{pd->handle, sge, writing}).address;
            if (advice != IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT &&
                !fault_in(address, sge.length, writing) && (flags & IBV_ADVISE_MR_FLAG_FLUSH))
                context.reject(EFAULT, "ibv_advise_mr: the {} bytes at {:#x} are not all mapped",
                               sge.length, address);
        }
    });
}

ibv_mw* alloc_window(ibv_pd* pd, ibv_mw_type type) {
    return pointer_from([&] {
        const abi::Keyed reply = Context::of(pd->context).call(abi::AllocWindow{pd->handle, type});
        return new ibv_mw{pd->context, pd, reply.key, reply.handle, type};
    });
}

int dealloc_window(ibv_mw* window) {
    return status_of([&] {
        Context::of(window->context).destroy(window->handle);
        delete window;
    });
}

ibv_dm* alloc_device_memory(ibv_context* verbs, ibv_alloc_dm_attr* attributes) {
    return pointer_from([&]() -> ibv_dm* {
        constexpr uint32_t kLargestAlignment = 6;
        Context& context = Context::of(verbs);
        if (attributes->comp_mask || attributes->log_align_req > kLargestAlignment)
            context.reject(EINVAL, "ibv_alloc_dm: comp_mask is not 0, or the alignment is over 64");
        const auto reply = context.call(abi::AllocDeviceMemory{attributes->length});
        const DestroyOnFailure undo(context, reply.handle);
        const auto write = [](ibv_dm* dm, uint64_t offset, const void* from, size_t size) {
            const auto& memory = ours<DeviceMemory>(dm);
            const int error = memory.check_copy(offset, size);
            if (!error) std::memcpy(memory.bytes + offset, from, size);
            return error;
        };
        const auto read = [](void* to, ibv_dm* dm, uint64_t offset, size_t size) {
            const auto& memory = ours<DeviceMemory>(dm);
            const int error = memory.check_copy(offset, size);
            if (!error) std::memcpy(to, memory.bytes + offset, size);
            return error;
        };
        return new DeviceMemory{{verbs, write, read, IBV_DM_MASK_HANDLE, reply.handle},
                                context.map(reply.location),
                                attributes->length};
    });
}

int free_device_memory(ibv_dm* memory) {
    return status_of([&] {
        Context::of(memory->context).destroy(memory->handle);
        delete &ours<DeviceMemory>(memory);
    });
}

}  // namespace

void add_memory_ops(Context& context) {
    context.advise_mr = advise;
    context.alloc_dm = alloc_device_memory;
    context.free_dm = free_device_memory;
    context.reg_dm_mr = [](ibv_pd* pd, ibv_dm* dm, uint64_t offset, size_t length,
                           unsigned access) {
        return register_region(pd, {pd->handle, dm->handle, access, offset, length});
    };
    context.context.ops.alloc_mw = alloc_window;
    context.context.ops.dealloc_mw = dealloc_window;
}

UROCE_VERB ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* address, size_t length, uint64_t iova,
                                    unsigned access) {
    return register_region(
        pd, {pd->handle, 0, access, reinterpret_cast<uint64_t>(address), length, iova});
}

UROCE_VERB ibv_mr* ibv_reg_mr_iova(ibv_pd* pd, void* address, size_t length, uint64_t iova,
                                   int access) {
    return ibv_reg_mr_iova2(pd, address, length, iova, access);
}

UROCE_VERB ibv_mr* ibv_reg_mr(ibv_pd* pd, void* address, size_t length, int access) {
    return ibv_reg_mr_iova2(pd, address, length, reinterpret_cast<uint64_t>(address), access);
}

// Whatever fails, the region stays as it was.
UROCE_VERB int ibv_rereg_mr(ibv_mr* verbs, int flags, ibv_pd* pd, void* address, size_t length,
                            int access) {
    const int error = status_of([&] {
        Region& region = ours<Region>(verbs);
        Context& context = Context::of(region.context);
        if (flags == 0 || (flags & ~IBV_REREG_MR_FLAGS_SUPPORTED) ||
            region.definition.device_memory || (access && !(flags & IBV_REREG_MR_CHANGE_ACCESS)) ||
            ((flags & IBV_REREG_MR_CHANGE_PD) && (!pd || pd->context != region.context)))
            context.reject(EINVAL, "ibv_rereg_mr: flags {:#x} do not fit the arguments", flags);

        abi::RegisterRegion wanted = region.definition;
        if (!(flags & IBV_REREG_MR_CHANGE_PD)) pd = region.pd;
        wanted.pd = pd->handle;
        if (flags & IBV_REREG_MR_CHANGE_ACCESS) wanted.access = access;
        if (flags & IBV_REREG_MR_CHANGE_TRANSLATION) {
            wanted.address = wanted.iova = reinterpret_cast<uint64_t>(address);
            wanted.length = length;
        }
        // As with mlx5, pages are pinned anew only if they have to be.
        const uint32_t had = region.definition.access;
        const bool same_pages = !(flags & IBV_REREG_MR_CHANGE_TRANSLATION) &&
                                !(wanted.access & ~had & IBV_ACCESS_LOCAL_WRITE) &&
                                !((wanted.access ^ had) & IBV_ACCESS_ON_DEMAND);
        SharedPages shared = same_pages ? SharedPages() : pin(context, wanted);
        auto prepared = Registrations::prepare(region, wanted);
        define(context, abi::ReregisterRegion{region.handle, wanted, same_pages}, shared);
        move_to_aliases(context, wanted, region.handle, shared.aliases);
        Aliases aliases = region.lose_effect(same_pages);
        region.take_effect(pd, wanted, std::move(prepared),
                           std::move(same_pages ? aliases : shared.aliases));
    });
    return error ? IBV_REREG_MR_ERR_INPUT : 0;
}

UROCE_VERB int ibv_dereg_mr(ibv_mr* verbs) {
    return status_of([&] {
        const Region& region = ours<Region>(verbs);
        Context::of(region.context).destroy(region.handle);
        region.lose_effect(false);
        delete &region;
    });
}

}  // namespace uroce::verbs
