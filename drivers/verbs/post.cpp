// ibv_post_send, ibv_post_recv, ibv_post_srq_recv and ibv_bind_mw.
#include "verbs/send_builder.hpp"

namespace uroce::verbs {
namespace {

int describe(const SendBuilder& builder, ibv_qp_type type, const ibv_send_wr& wr,
             ibv_mw_type window_type) {
    abi::SendWqe& wqe = builder.wqe();
    wqe.immediate = wr.imm_data;
    wqe.srq_number = type == IBV_QPT_XRC_SEND ? wr.qp_type.xrc.remote_srqn : 0;
    const auto& atomic = wr.wr.atomic;
    switch (wr.opcode) {
    case IBV_WR_LOCAL_INV: return 0;
    case IBV_WR_BIND_MW:
        return builder.set_bind(wr.bind_mw.mw, wr.bind_mw.rkey, wr.bind_mw.bind_info, window_type);
    case IBV_WR_ATOMIC_CMP_AND_SWP:
        wqe.rdma = {atomic.remote_addr, atomic.rkey, atomic.swap, atomic.compare_add};
        break;
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
        wqe.rdma = {atomic.remote_addr, atomic.rkey, atomic.compare_add};
        break;
    default:
        if (type != IBV_QPT_UD) {
            wqe.rdma = {wr.wr.rdma.remote_addr, wr.wr.rdma.rkey};
        } else if (const int error = builder.set_destination(wr.wr.ud.ah, wr.wr.ud.remote_qpn,
                                                             wr.wr.ud.remote_qkey)) {
            return error;
        }
    }
    const std::span<const ibv_sge> sges(wr.sg_list, static_cast<unsigned>(wr.num_sge));
    return (wr.send_flags & IBV_SEND_INLINE) && wr.num_sge >= 0 && builder.gathers()
               ? builder.set_inline(sges)
               : builder.set_sges(sges);
}

int post_sends(Qp& qp, ibv_send_wr* wr, ibv_send_wr** bad, ibv_mw_type window_type) {
    SendBuilder builder(qp);
    qp.send_lock.lock();
    int error = builder.check_state();
    while (wr && !error && !(error = builder.begin(wr->opcode, wr->wr_id, wr->send_flags))) {
        error = describe(builder, qp.qp_base.qp_type, *wr, window_type);
        if (error) builder.abandon_last();
        if (!error) wr = wr->next;
    }
    builder.publish_and_unlock();
    if (error) *bad = wr;
    return error;
}

int bind_window(ibv_qp* qp, ibv_mw* window, ibv_mw_bind* bind) {
    ibv_send_wr wr{.wr_id = bind->wr_id, .opcode = IBV_WR_BIND_MW, .send_flags = bind->send_flags};
    wr.bind_mw = {window, ibv_inc_rkey(window->rkey), bind->bind_info};
    ibv_send_wr* bad = nullptr;
    const int error = post_sends(ours<Qp>(qp), &wr, &bad, IBV_MW_TYPE_1);
    if (!error) window->rkey = wr.bind_mw.rkey;
    return error;
}

// Leaves `wr` at the request that failed. An SRQ's slots come free as the worker takes them.
int draft_receives(Context& context, ReceiveRing& queue, ibv_recv_wr*& wr, abi::Post post) {
    const char* verb = post == abi::Post::receive ? "ibv_post_recv" : "ibv_post_srq_recv";
    if (context.is_dead()) return EIO;
    if (const int error = context.consult(post)) return error;
    const auto is_full = [&] {
        return queue.produced - queue.freed.load(std::memory_order_acquire) >=
               queue.ring.capacity();
    };
    for (; wr; wr = wr->next) {
        if (post == abi::Post::srq_receive && is_full())
            queue.freed = queue.ring.header().consumed.load();
        if (is_full())
            return context.refuse(ENOMEM, "{}: all {} slots of the queue are taken", verb,
                                  queue.ring.capacity());
        const auto count = static_cast<uint32_t>(wr->num_sge);
        if (count > queue.max_sge)
            return context.refuse(EINVAL, "{}: num_sge is {}, above the queue's {}", verb,
                                  wr->num_sge, queue.max_sge);
        queue.ring.prefetch_to_write(queue.produced);
        auto* wqe = reinterpret_cast<abi::ReceiveWqe*>(queue.ring.slot(queue.produced++));
        *wqe = {wr->wr_id, count};
        for (uint32_t i = 0; i < count; ++i)
            reinterpret_cast<ibv_sge*>(wqe + 1)[i] = wr->sg_list[i];
    }
    return 0;
}

int post_receives(ibv_qp* verbs, ibv_recv_wr* wr, ibv_recv_wr** bad) {
    Qp& qp = ours<Qp>(verbs);
    int error = 0;
    if (verbs->state == IBV_QPS_RESET) {
        error = qp.owner->refuse(EINVAL, "ibv_post_recv: QP {} is in RESET, not yet INIT",
                                 verbs->qp_num);
    } else if (qp.receives.ring) {
        const std::scoped_lock lock(qp.receives.lock);
        error = draft_receives(*qp.owner, qp.receives, wr, abi::Post::receive);
        if (qp.receives.ring.publish_needs_doorbell(qp.receives.produced))
            qp.owner->ring(qp.worker, verbs->qp_num);
    } else {
        error = qp.owner->refuse(EINVAL, "ibv_post_recv: QP {} has {}", verbs->qp_num,
                                 verbs->srq ? "an SRQ; post to that" : "no receive queue");
    }
    if (error) *bad = wr;
    return error;
}

int post_shared_receives(ibv_srq* verbs, ibv_recv_wr* wr, ibv_recv_wr** bad) {
    ReceiveRing& queue = ours<Srq>(verbs).receives;
    const std::scoped_lock lock(queue.lock);
    const int error =
        draft_receives(Context::of(verbs->context), queue, wr, abi::Post::srq_receive);
    queue.ring.header().produced.store(queue.produced, std::memory_order_release);
    if (error) *bad = wr;
    return error;
}

}  // namespace

uint32_t opcodes_of(ibv_qp_type type) {
    constexpr uint32_t kDatagram = 1 << IBV_WR_SEND | 1 << IBV_WR_SEND_WITH_IMM;
    constexpr uint32_t kConnected = kDatagram | 1 << IBV_WR_RDMA_WRITE |
                                    1 << IBV_WR_RDMA_WRITE_WITH_IMM | 1 << IBV_WR_LOCAL_INV |
                                    1 << IBV_WR_BIND_MW;
    constexpr uint32_t kReliable = kConnected | 1 << IBV_WR_RDMA_READ |
                                   1 << IBV_WR_ATOMIC_CMP_AND_SWP |
                                   1 << IBV_WR_ATOMIC_FETCH_AND_ADD | 1 << IBV_WR_SEND_WITH_INV;
    if (type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND) return kReliable;
    if (type == IBV_QPT_UC) return kConnected;
    return type == IBV_QPT_UD ? kDatagram : 0;
}

void add_post_ops(Context& context) {
    ibv_context_ops& ops = context.context.ops;
    ops.post_send = [](ibv_qp* qp, ibv_send_wr* wr, ibv_send_wr** bad) {
        return post_sends(ours<Qp>(qp), wr, bad, IBV_MW_TYPE_2);
    };
    ops.bind_mw = bind_window;
    ops.post_recv = post_receives;
    ops.post_srq_recv = post_shared_receives;
}

}  // namespace uroce::verbs
