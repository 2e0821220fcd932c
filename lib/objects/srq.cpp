#include "objects/srq.hpp"

#include "objects/queue_sizes.hpp"

namespace uroce::objects {

Srq::Srq(Context& context, const abi::CreateSrq& request)
    : Object(kKind),
      xrcd(context.get_if_set<Xrcd>(request.xrcd)),
      worker(xrcd ? xrcd->domain->worker : context.next_worker()),
      context_(context),
      pd_(context.get<Pd>(request.pd)),
      cq_(xrcd ? context.get<Cq>(request.cq) : nullptr),
      size_(grant(request.attributes)),
      async_events_(context.async_events, request.cookie),
      ring_(make_ring(size_.max_wr)),
      queue_(ring_.view(), pd_->id) {
    queue_.raise = async_events_.raiser();
    if (!xrcd) return;
    queue_.xrc_domain = xrcd->domain.get();
    queue_.xrc_cq = &cq_->queue();
    queue_.number = context.device.tables().srqs.next_number();
    context.device.tables().srqs.insert(queue_);
}

ibv_srq_attr Srq::grant(const ibv_srq_attr& asked) const {
    const abi::Capabilities limits = context_.device.limits();
    if (asked.max_wr == 0) fail(EINVAL, "max_wr is 0");
    check_at_most("max_wr", asked.max_wr, "max_srq_wr", limits.max_srq_wr);
    check_at_most("max_sge", asked.max_sge, "max_srq_sge", limits.max_sge);
    return grant_srq(asked, limits);
}

SharedRing Srq::make_ring(uint32_t entries) const {
    return {context_.arena, entries, receive_stride(size_.max_sge)};
}

abi::CreateSrq::Reply Srq::modify(uint32_t mask, const ibv_srq_attr& wanted) {
    if (mask & ~(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT)) fail(EINVAL, "mask {:#x} is unknown", mask);
    const uint32_t size = mask & IBV_SRQ_MAX_WR ? grant({wanted.max_wr}).max_wr : size_.max_wr;
    SharedRing resized = mask & IBV_SRQ_MAX_WR ? make_ring(size) : SharedRing();
    uint32_t limit = 0;
    context_.device.on_worker(worker, [&](transport::Engine&) {
        limit = mask & IBV_SRQ_LIMIT ? wanted.srq_limit : queue_.limit;
        check_at_most("srq_limit", limit, "max_wr", size);
        if (mask & IBV_SRQ_MAX_WR) {
            check_at_most("the number posted", queue_.posted(), "the new max_wr", wanted.max_wr);
            queue_.move_to(resized.view());
            std::swap(ring_, resized);
        }
        queue_.limit = limit;
    });
    size_.max_wr = size;
    return {handle, queue_.number, {size, size_.max_sge, limit}, ring_.layout};
}

void Srq::retire(abi::Destroy::Reply& reply) {
    if (xrcd) {
        context_.device.tables().srqs.erase(queue_.number);
        context_.device.services.await_workers();
    }
    reply.async_events = async_events_.close();
}

void Srq::abandon(EndingQps& /*qps*/) {
    if (xrcd) context_.device.tables().srqs.erase(queue_.number);
}

}  // namespace uroce::objects
