// Protection, parent, thread and XRC domains.
#include <fcntl.h>

#include "verbs/objects.hpp"

namespace uroce::verbs {
namespace {

struct ThreadDomain : ibv_td {
    using Base = ibv_td;
    std::atomic<unsigned> parent_domains = 0;
};

ibv_td* alloc_thread_domain(ibv_context* context, ibv_td_init_attr* attributes) {
    return pointer_from([&]() -> ibv_td* {
        if (attributes->comp_mask)
            Context::of(context).reject(EINVAL, "ibv_alloc_td: comp_mask is not 0");
        return new ThreadDomain{{context}};
    });
}

int dealloc_thread_domain(ibv_td* verbs) {
    auto& domain = ours<ThreadDomain>(verbs);
    if (domain.parent_domains)
        return Context::of(verbs->context)
            .fail_verb(EBUSY, "ibv_dealloc_td: a parent domain uses it");
    delete &domain;
    return 0;
}

// Its allocators go unused, as they may: the queues have to be in memory that the daemon shares.
ibv_pd* alloc_parent_domain(ibv_context* context, ibv_parent_domain_init_attr* attributes) {
    return pointer_from([&]() -> ibv_pd* {
        // Newer than rdma-core 44. As with mlx5, it changes nothing outside a confidential guest.
        constexpr uint32_t kAllowUnprotectedMemory = 1 << 2;
        constexpr uint32_t kKnown = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS |
                                    IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT |
                                    kAllowUnprotectedMemory;
        if (!attributes->pd || (attributes->comp_mask & ~kKnown))
            Context::of(context).reject(EINVAL,
                                        "ibv_alloc_parent_domain: no PD, or a bad comp_mask");
        Pd& wrapped = ours<Pd>(attributes->pd);
        Pd* parent = new Pd{{context, wrapped.handle}, &wrapped, attributes->td};
        ++wrapped.parent_domains;
        if (attributes->td) ++ours<ThreadDomain>(attributes->td).parent_domains;
        return parent;
    });
}

ibv_xrcd* open_xrcd(ibv_context* verbs, ibv_xrcd_init_attr* attributes) {
    return pointer_from([&]() -> ibv_xrcd* {
        Context& context = Context::of(verbs);
        if (attributes->comp_mask != (IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS))
            context.reject(EINVAL, "ibv_open_xrcd: comp_mask must name both fd and oflags");
        const std::span<const int> file(&attributes->fd, attributes->fd == -1 ? 0 : 1);
        return new Xrcd{{verbs}, context.call(abi::OpenXrcd{attributes->oflags}, file).handle};
    });
}

int close_xrcd(ibv_xrcd* verbs) {
    return status_of([&] {
        Xrcd& xrcd = ours<Xrcd>(verbs);
        Context::of(verbs->context).destroy(xrcd.handle);
        delete &xrcd;
    });
}

}  // namespace

void add_domain_ops(Context& context) {
    context.alloc_td = alloc_thread_domain;
    context.dealloc_td = dealloc_thread_domain;
    context.alloc_parent_domain = alloc_parent_domain;
    context.open_xrcd = open_xrcd;
    context.close_xrcd = close_xrcd;
}

UROCE_VERB ibv_pd* ibv_alloc_pd(ibv_context* context) {
    return pointer_from([&]() -> ibv_pd* {
        return new Pd{{context, Context::of(context).call(abi::AllocPd{}).handle}};
    });
}

UROCE_VERB int ibv_dealloc_pd(ibv_pd* verbs) {
    return status_of([&] {
        Pd& pd = ours<Pd>(verbs);
        Context& context = Context::of(pd.context);
        if (pd.parent_domains) context.reject(EBUSY, "ibv_dealloc_pd: a parent domain uses it");
        if (pd.users) context.reject(EBUSY, "ibv_dealloc_pd: a QP or MR uses the parent domain");
        if (pd.wrapped) {
            --pd.wrapped->parent_domains;
        } else {
            context.destroy(pd.handle);
        }
        if (pd.thread_domain) --ours<ThreadDomain>(pd.thread_domain).parent_domains;
        delete &pd;
    });
}

}  // namespace uroce::verbs
