#include "verbs/objects.hpp"

namespace uroce::verbs {
namespace {

void adopt(Srq& srq, uint32_t asked, const abi::CreateSrq::Reply& reply) {
    const uint32_t granted = reply.attributes.max_wr;
    srq.receives.adopt(Context::of(srq.context).map(reply.ring), {asked, granted});
    srq.asked = asked;
    srq.size.max_wr = reported(asked, granted);
}

ibv_srq* create_srq(ibv_context* verbs, ibv_srq_init_attr_ex* wanted) {
    return pointer_from([&]() -> ibv_srq* {
        Context& context = Context::of(verbs);
        const auto has = [&](uint32_t bit) { return (wanted->comp_mask & bit) != 0; };
        const ibv_srq_type type = has(IBV_SRQ_INIT_ATTR_TYPE) ? wanted->srq_type : IBV_SRQT_BASIC;
        if (type != IBV_SRQT_BASIC && type != IBV_SRQT_XRC)
            context.reject(EOPNOTSUPP, "ibv_create_srq_ex: tag matching is unsupported");
        const bool xrc = type == IBV_SRQT_XRC;
        if (!has(IBV_SRQ_INIT_ATTR_PD) || !wanted->pd ||
            (xrc && !(has(IBV_SRQ_INIT_ATTR_XRCD) && has(IBV_SRQ_INIT_ATTR_CQ) && wanted->xrcd &&
                      wanted->cq)))
            context.reject(EINVAL, "ibv_create_srq_ex: it needs a PD, and for XRC a domain and CQ");

        auto srq = std::make_unique<Srq>();
        const auto reply = context.call(
            abi::CreateSrq{context.handle_of(wanted->pd), xrc ? ours<Xrcd>(wanted->xrcd).handle : 0,
                           xrc ? context.handle_of(wanted->cq) : 0, wanted->attr,
                           reinterpret_cast<uint64_t>(srq.get())});
        const DestroyOnFailure undo(context, reply.handle);
        srq->context = verbs;
        srq->srq_context = wanted->srq_context;
        srq->pd = wanted->pd;
        srq->handle = reply.handle;
        if (xrc) srq->number = reply.number;
        srq->receives.open(context, ReceiveRing<Context>::Kind::shared,
                           {wanted->attr.max_sge, reply.attributes.max_sge});
        srq->size.max_sge = reported(wanted->attr.max_sge, reply.attributes.max_sge);
        adopt(*srq, wanted->attr.max_wr, reply);
        wanted->attr.max_wr = srq->size.max_wr;
        wanted->attr.max_sge = srq->size.max_sge;
        return srq.release();
    });
}

}  // namespace

void add_srq_ops(Context& context) {
    context.create_srq_ex = create_srq;
    context.get_srq_num = [](ibv_srq* verbs, uint32_t* number) {
        const Srq& srq = ours<Srq>(verbs);
        *number = srq.number.value_or(0);
        return srq.number ? 0 : EOPNOTSUPP;
    };
}

UROCE_VERB ibv_srq* ibv_create_srq(ibv_pd* pd, ibv_srq_init_attr* wanted) {
    ibv_srq_init_attr_ex extended{wanted->srq_context, wanted->attr, IBV_SRQ_INIT_ATTR_PD,
                                  IBV_SRQT_BASIC, pd};
    ibv_srq* srq = create_srq(pd->context, &extended);
    wanted->attr = extended.attr;
    return srq;
}

UROCE_VERB int ibv_modify_srq(ibv_srq* verbs, ibv_srq_attr* attributes, int mask) {
    return status_of([&] {
        Srq& srq = ours<Srq>(verbs);
        const auto ask = [&](uint32_t size) {
            return Context::of(srq.context)
                .call(abi::ModifySrq{srq.handle,
                                     static_cast<uint32_t>(mask),
                                     {size, attributes->max_sge, attributes->srq_limit}});
        };
        // Only a resize has to hold up posts.
        if (!(mask & IBV_SRQ_MAX_WR)) return void(ask(attributes->max_wr));
        const std::scoped_lock lock(srq.lock);
        resize_queue(attributes->max_wr, srq.asked, ask,
                     [&](uint32_t size, const auto& reply) { adopt(srq, size, reply); });
        attributes->max_wr = srq.size.max_wr;
    });
}

UROCE_VERB int ibv_query_srq(ibv_srq* verbs, ibv_srq_attr* attributes) {
    return status_of([&] {
        Srq& srq = ours<Srq>(verbs);
        const auto reply = Context::of(srq.context).call(abi::ModifySrq{srq.handle});
        const std::scoped_lock lock(srq.lock);
        *attributes = {srq.size.max_wr, srq.size.max_sge, reply.attributes.srq_limit};
    });
}

UROCE_VERB int ibv_destroy_srq(ibv_srq* verbs) {
    return status_of([&] {
        Srq& srq = ours<Srq>(verbs);
        Context& context = Context::of(srq.context);
        const abi::Destroy::Reply read = context.destroy(srq.handle);
        context.await(srq.async_acknowledgements(), read.async_events, srq.async_events_handed_out);
        delete &srq;
    });
}

}  // namespace uroce::verbs
