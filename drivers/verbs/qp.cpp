// Creating, changing and destroying QPs.
#include "verbs/cq.hpp"

namespace uroce::verbs {
namespace {

template <class Visit>
void for_each_cq(Qp& qp, Visit visit) {
    if (qp.qp_base.send_cq) visit(ours<Cq>(qp.qp_base.send_cq));
    if (qp.qp_base.recv_cq && qp.qp_base.recv_cq != qp.qp_base.send_cq)
        visit(ours<Cq>(qp.qp_base.recv_cq));
}

uint64_t send_ops_of(ibv_qp_type type) {
    if (type == IBV_QPT_XRC_RECV) return 0;
    uint64_t flags = 0;
    for (const abi::WrOpcode& opcode : abi::kWrOpcodes)
        if (opcode.is_offered_by(abi::service_of(type))) flags |= opcode.send_ops_flag;
    return flags;
}

void open_queues(Qp& qp, const ibv_qp_cap& asked, const abi::CreateQp::Reply& reply) {
    Context& context = *qp.owner;
    const ibv_qp_cap& granted = reply.capacities;
    qp.sends.open(context, reply.qpn, context.map(reply.send_queue), asked, granted);
    qp.receives.open(context, ReceiveRing<Context>::Kind::of_a_qp,
                     {asked.max_recv_sge, granted.max_recv_sge});
    qp.receives.adopt(context.map(reply.receive_queue), {asked.max_recv_wr, granted.max_recv_wr});
    for (const auto size :
         {&ibv_qp_cap::max_send_wr, &ibv_qp_cap::max_recv_wr, &ibv_qp_cap::max_send_sge,
          &ibv_qp_cap::max_recv_sge, &ibv_qp_cap::max_inline_data})
        qp.capacities.*size = reported(asked.*size, granted.*size);
}

void check_request(Context& context, const ibv_qp_init_attr_ex& wanted) {
    constexpr uint32_t kSupported = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD |
                                    IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    const uint32_t mask = wanted.comp_mask;
    if ((mask & ~kSupported) || ((mask & IBV_QP_INIT_ATTR_CREATE_FLAGS) && wanted.create_flags))
        context.reject(EOPNOTSUPP,
                       "ibv_create_qp_ex: comp_mask {:#x} or create_flags ask for an offload",
                       mask);
    if ((mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) &&
        (wanted.send_ops_flags & ~send_ops_of(wanted.qp_type)))
        context.reject(EOPNOTSUPP, "ibv_create_qp_ex: this QP type lacks send_ops_flags {:#x}",
                       wanted.send_ops_flags & ~send_ops_of(wanted.qp_type));
}

std::unique_ptr<Qp> new_qp(Context& context, void* qp_context, ibv_qp_type type) {
    auto qp = std::make_unique<Qp>();
    qp->owner = &context;
    qp->qp_base.context = &context.context;
    qp->qp_base.qp_context = qp_context;
    qp->qp_base.qp_type = type;
    return qp;
}

ibv_qp* create_qp(ibv_context* verbs, ibv_qp_init_attr_ex* wanted) {
    return pointer_from([&] {
        Context& context = Context::of(verbs);
        check_request(context, *wanted);
        auto qp = new_qp(context, wanted->qp_context, wanted->qp_type);
        ibv_qp& base = qp->qp_base;
        ibv_xrcd* xrcd = wanted->comp_mask & IBV_QP_INIT_ATTR_XRCD ? wanted->xrcd : nullptr;
        // An XRC receive QP has no use for a PD, but librdmacm reads its own back from here.
        base.pd = wanted->comp_mask & IBV_QP_INIT_ATTR_PD ? wanted->pd : nullptr;
        ibv_pd* pd = nullptr;
        if (wanted->qp_type != IBV_QPT_XRC_RECV) {
            pd = base.pd;
            base.send_cq = wanted->send_cq;
        }
        if (wanted->qp_type != IBV_QPT_XRC_RECV && wanted->qp_type != IBV_QPT_XRC_SEND) {
            base.recv_cq = wanted->recv_cq;
            base.srq = wanted->srq;
        }
        const bool extended = wanted->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        const auto reply = context.call(abi::CreateQp{
            wanted->qp_type, context.handle_of(pd), xrcd ? ours<Xrcd>(xrcd).handle : 0,
            context.handle_of(base.send_cq), context.handle_of(base.recv_cq),
            context.handle_of(base.srq), wanted->cap, wanted->sq_sig_all != 0,
            reinterpret_cast<uint64_t>(qp.get()), extended ? wanted->send_ops_flags : 0});
        const DestroyOnFailure undo(context, reply.handle);

        qp->pd_use = use(base.pd);
        base.handle = reply.handle;
        base.qp_num = reply.qpn;
        qp->worker = reply.worker;
        qp->signals_all = wanted->sq_sig_all;
        open_queues(*qp, wanted->cap, reply);
        wanted->cap = qp->capacities;
        if (extended) add_extended_ops(*qp);
        if (pd && ours<Pd>(pd).thread_domain) {
            qp->send_lock.disable();
            qp->receive_lock.disable();
        }
        for_each_cq(*qp, [&](Cq& cq) { cq.attach(*qp); });
        return &qp.release()->qp_base;
    });
}

ibv_qp* open_qp(ibv_context* verbs, ibv_qp_open_attr* wanted) {
    return pointer_from([&] {
        constexpr uint32_t kNeeded =
            IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
        Context& context = Context::of(verbs);
        if ((wanted->comp_mask & kNeeded) != kNeeded || wanted->qp_type != IBV_QPT_XRC_RECV)
            context.reject(EINVAL, "ibv_open_qp: it needs a number, a domain and IBV_QPT_XRC_RECV");
        const bool has_context = wanted->comp_mask & IBV_QP_OPEN_ATTR_CONTEXT;
        auto qp = new_qp(context, has_context ? wanted->qp_context : nullptr, wanted->qp_type);
        qp->qp_base.handle = context
                                 .call(abi::OpenQp{ours<Xrcd>(wanted->xrcd).handle, wanted->qp_num,
                                                   reinterpret_cast<uint64_t>(qp.get())})
                                 .handle;
        qp->qp_base.qp_num = wanted->qp_num;
        qp->qp_base.state = IBV_QPS_UNKNOWN;
        open_queues(*qp, {}, {.qpn = wanted->qp_num});
        return &qp.release()->qp_base;
    });
}

int change_membership(ibv_qp* qp, const ibv_gid* group, bool attach) {
    return status_of(
        [&] { Context::of(qp->context).call(abi::ChangeMembership{qp->handle, attach, *group}); });
}

}  // namespace

void add_qp_ops(Context& context) {
    context.create_qp_ex = create_qp;
    context.open_qp = open_qp;
    context.modify_qp_rate_limit = [](ibv_qp* qp, ibv_qp_rate_limit_attr* wanted) {
        ibv_qp_attr attributes{.rate_limit = wanted->rate_limit};
        return ibv_modify_qp(qp, &attributes, IBV_QP_RATE_LIMIT);
    };
}

UROCE_VERB ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* wanted) {
    ibv_qp_init_attr_ex extended{wanted->qp_context, wanted->send_cq,     wanted->recv_cq,
                                 wanted->srq,        wanted->cap,         wanted->qp_type,
                                 wanted->sq_sig_all, IBV_QP_INIT_ATTR_PD, pd};
    ibv_qp* qp = create_qp(pd->context, &extended);
    wanted->cap = extended.cap;
    return qp;
}

UROCE_VERB ibv_qp_ex* ibv_qp_to_qp_ex(ibv_qp* verbs) {
    Qp& qp = ours<Qp>(verbs);
    return qp.wr_start ? &qp : nullptr;
}

UROCE_VERB int ibv_modify_qp(ibv_qp* verbs, ibv_qp_attr* attributes, int mask) {
    return status_of([&] {
        Qp& qp = ours<Qp>(verbs);
        abi::ModifyQp request{verbs->handle, static_cast<uint32_t>(mask)};
        // An old program's structure ends before the rate limit.
        std::memcpy(
            &request.attributes, attributes,
            mask & IBV_QP_RATE_LIMIT ? sizeof *attributes : offsetof(ibv_qp_attr, rate_limit));
        const std::scoped_lock lock(qp.state_lock);
        const abi::ModifyQp::Reply progress = qp.owner->call(request);
        if (!(mask & IBV_QP_STATE)) return;
        qp.set_state(attributes->qp_state);
        if (attributes->qp_state != IBV_QPS_RESET) return;
        qp.was_reset = true;
        for_each_cq(qp, [&](Cq& cq) { cq.reset(qp, progress); });
    });
}

UROCE_VERB int ibv_query_qp(ibv_qp* verbs, ibv_qp_attr* attributes, int mask,
                            ibv_qp_init_attr* created) {
    return status_of([&] {
        Qp& qp = ours<Qp>(verbs);
        const std::scoped_lock lock(qp.state_lock);
        ibv_qp_attr found = qp.owner->call(abi::QueryQp{verbs->handle});
        found.cap = qp.capacities;
        *attributes = found;
        if (mask & IBV_QP_STATE) qp.set_state(found.qp_state);
        *created = {verbs->qp_context, verbs->send_cq, verbs->recv_cq, verbs->srq,
                    qp.capacities,     verbs->qp_type, qp.signals_all};
    });
}

// Packets land in order and a WRITE's last word last, but within a packet one block copy stores
// its bytes in any order.
UROCE_VERB int ibv_query_qp_data_in_order(ibv_qp* /*qp*/, ibv_wr_opcode /*op*/,
                                          uint32_t /*flags*/) {
    return 0;
}

UROCE_VERB int ibv_destroy_qp(ibv_qp* verbs) {
    return status_of([&] {
        Qp& qp = ours<Qp>(verbs);
        const abi::Destroy::Reply read = qp.owner->destroy(verbs->handle);
        for_each_cq(qp, [&](Cq& cq) { cq.detach(qp, read.completions); });
        qp.owner->await(qp.async_acknowledgements(), read.async_events, qp.async_events_handed_out);
        delete &qp;
    });
}

UROCE_VERB int ibv_attach_mcast(ibv_qp* qp, const ibv_gid* group, uint16_t /*lid*/) {
    return change_membership(qp, group, true);
}

UROCE_VERB int ibv_detach_mcast(ibv_qp* qp, const ibv_gid* group, uint16_t /*lid*/) {
    return change_membership(qp, group, false);
}

}  // namespace uroce::verbs
