#include "objects/qp_handle.hpp"

#include "objects/queue_sizes.hpp"

namespace uroce::objects {

QpHandle::QpHandle(Context& context, const abi::CreateQp& request)
    : Object(kKind), events_(context.async_events, request.cookie) {
    const bool two_sided =
        request.type == IBV_QPT_RC || request.type == IBV_QPT_UC || request.type == IBV_QPT_UD;
    if (!two_sided && request.type != IBV_QPT_XRC_SEND && request.type != IBV_QPT_XRC_RECV)
        fail(EOPNOTSUPP, "QP type {} is not RC, UC, UD or XRC", request.type);
    if (request.type == IBV_QPT_XRC_RECV) {
        xrcd_ = context.get<Xrcd>(request.xrcd);
    } else {
        add_send_queue(context, request);
    }
    if (two_sided) add_receive_queue(context, request);

    const unsigned worker = xrcd_  ? xrcd_->domain->worker
                            : srq_ ? srq_->worker
                                   : context.next_worker();
    const transport::QpSetup setup{.type = static_cast<ibv_qp_type>(request.type),
                                   .pd = pd_ ? pd_->id : transport::PdId{},
                                   .signal_all = request.signal_all != 0,
                                   .cookie = request.cookie,
                                   .send_ring = send_queue_.view(),
                                   .receive_ring = receive_queue_.view(),
                                   .srq = srq_ ? &srq_->queue() : nullptr,
                                   .xrc_domain = xrcd_ ? xrcd_->domain.get() : nullptr,
                                   .send_cq = send_cq_ ? &send_cq_->queue() : nullptr,
                                   .receive_cq = receive_cq_ ? &receive_cq_->queue() : nullptr,
                                   .process = context.account.get()};
    pair_ = std::make_shared<QueuePair>(context.device, worker, setup,
                                        QueuePair::Listener{&events_, context.owner});
    if (xrcd_) xrcd_->domain->qps[pair_->qp.number] = pair_;
}

QpHandle::QpHandle(Context& context, const abi::OpenQp& request)
    : Object(kKind),
      events_(context.async_events, request.cookie),
      xrcd_(context.get<Xrcd>(request.xrcd)) {
    const auto found = xrcd_->domain->qps.find(request.qpn);
    if (found == xrcd_->domain->qps.end())
        fail(EINVAL, "the XRC domain has no receive QP {}", request.qpn);
    pair_ = found->second.lock();
    pair_->add_listener({&events_, context.owner});
}

void QpHandle::add_send_queue(Context& context, const abi::CreateQp& request) {
    const ibv_qp_cap& wanted = request.capacities;
    const abi::Capabilities limits = context.device.limits();
    check_at_most("max_send_wr", wanted.max_send_wr, "max_qp_wr", limits.max_qp_wr);
    check_at_most("max_send_sge", wanted.max_send_sge, "max_sge", limits.max_sge);
    // A program can find this limit only by trying, and libfabric tries dozens of times. So the
    // failure is no misuse, and is explained only once.
    if (wanted.max_inline_data > limits.max_inline_data) {
        if (std::exchange(context.inline_limit_explained, true)) throw Blameless(EINVAL, "");
        throw Blameless(EINVAL, fmt::format("max_inline_data is {}, above the limit of {}",
                                            wanted.max_inline_data, limits.max_inline_data));
    }

    grant_send_queue(granted_, wanted, static_cast<ibv_qp_type>(request.type), request.send_ops,
                     limits);
    pd_ = context.get<Pd>(request.pd);
    send_cq_ = context.get<Cq>(request.send_cq);
    send_queue_ = {context.arena, granted_.max_send_wr, send_stride(granted_)};
}

void QpHandle::add_receive_queue(Context& context, const abi::CreateQp& request) {
    receive_cq_ = context.get<Cq>(request.receive_cq);
    srq_ = context.get_if_set<Srq>(request.srq);
    if (srq_ && srq_->xrcd) fail(EINVAL, "an XRC SRQ serves only XRC receive QPs");
    if (srq_) return;

    const ibv_qp_cap& wanted = request.capacities;
    const abi::Capabilities limits = context.device.limits();
    check_at_most("max_recv_wr", wanted.max_recv_wr, "max_qp_wr", limits.max_qp_wr);
    check_at_most("max_recv_sge", wanted.max_recv_sge, "max_sge", limits.max_sge);
    grant_receive_queue(granted_, wanted, limits);
    receive_queue_ = {context.arena, granted_.max_recv_wr, receive_stride(granted_.max_recv_sge)};
}

abi::CreateQp::Reply QpHandle::describe() const {
    return {handle,   pair_->qp.number,   pair_->qp.engine,
            granted_, send_queue_.layout, receive_queue_.layout};
}

void QpHandle::check_idle() {
    if (pair_->is_attached())
        fail(EBUSY, "destroy QP {}: it is attached to a multicast group", pair_->qp.number);
}

void QpHandle::retire(abi::Destroy::Reply& reply) {
    EndingQps qps;
    abandon(qps);
    if (!qps.empty()) reply.completions = qps.front()->end();
    qps.clear();
    reply.async_events = events_.close();
}

void QpHandle::abandon(EndingQps& qps) {
    if (pair_.use_count() > 1) {
        pair_->remove_listener(events_);
        return pair_.reset();
    }
    if (xrcd_) xrcd_->domain->qps.erase(pair_->qp.number);
    qps.push_back(std::move(pair_));
}

}  // namespace uroce::objects
