// ibv_post_send, ibv_post_recv, ibv_post_srq_recv and ibv_bind_mw.
#include "verbs/post.hpp"

namespace uroce::verbs {
namespace {

int add_send(Qp& qp, const ibv_send_wr& wr) {
    if (const int error = qp.sends.add(wr)) return error;
    const ibv_qp_type type = qp.qp_base.qp_type;
    if (type == IBV_QPT_XRC_SEND) qp.sends.wqe().srq_number = wr.qp_type.xrc.remote_srqn;
    // With any other opcode the union holds no handle, and the worker will fail the request.
    if (type != IBV_QPT_UD || (wr.opcode != IBV_WR_SEND && wr.opcode != IBV_WR_SEND_WITH_IMM))
        return 0;
    const int error = set_destination(qp, wr.wr.ud.ah, wr.wr.ud.remote_qpn, wr.wr.ud.remote_qkey);
    if (error) qp.sends.abandon_last();
    return error;
}

int post_sends(ibv_qp* verbs, ibv_send_wr* wr, ibv_send_wr** bad) {
    Qp& qp = ours<Qp>(verbs);
    int error = start_sends(qp);
    while (wr && !error && !(error = add_send(qp, *wr))) wr = wr->next;
    finish_sends(qp);
    if (error) *bad = wr;
    return error;
}

int bind_window(ibv_qp* qp, ibv_mw* window, ibv_mw_bind* bind) {
    ibv_send_wr wr{.wr_id = bind->wr_id, .opcode = IBV_WR_BIND_MW, .send_flags = bind->send_flags};
    wr.bind_mw = {window, ibv_inc_rkey(window->rkey), bind->bind_info};
    ibv_send_wr* bad = nullptr;
    const int error = post_sends(qp, &wr, &bad);
    if (!error) window->rkey = wr.bind_mw.rkey;
    return error;
}

int add_receives(Context& context, ReceiveRing<Context>& ring, ibv_recv_wr*& wr, abi::Post post) {
    if (context.is_dead()) return EIO;
    if (const int error = context.consult(post)) return error;
    return ring.add(wr);
}

// See check_early_send.
[[gnu::cold]] int check_early_receive(Qp& qp) {
    constexpr const char* kText = "ibv_post_recv: QP {} is in RESET, not yet INIT";
    if (qp.was_reset) return qp.owner->fail_verb(EINVAL, kText, qp.qp_base.qp_num);
    if (!std::exchange(qp.early_receive_explained, true))
        tolerate(*qp.owner, kText, qp.qp_base.qp_num);
    return 0;
}

int post_receives(ibv_qp* verbs, ibv_recv_wr* wr, ibv_recv_wr** bad) {
    Qp& qp = ours<Qp>(verbs);
    int error = 0;
    if (qp.receives) {
        const std::scoped_lock lock(qp.receive_lock);
        if (qp.state() == IBV_QPS_RESET) error = check_early_receive(qp);
        if (!error) error = add_receives(*qp.owner, qp.receives, wr, abi::Post::receive);
        if (qp.receives.publish_needs_doorbell()) qp.owner->ring(qp.worker, verbs->qp_num);
    } else {
        error = qp.owner->fail_verb(EINVAL, "ibv_post_recv: QP {} has {}", verbs->qp_num,
                                    verbs->srq ? "an SRQ; post to that" : "no receive queue");
    }
    if (error) *bad = wr;
    return error;
}

int post_shared_receives(ibv_srq* verbs, ibv_recv_wr* wr, ibv_recv_wr** bad) {
    Srq& srq = ours<Srq>(verbs);
    const std::scoped_lock lock(srq.lock);
    const int error =
        add_receives(Context::of(verbs->context), srq.receives, wr, abi::Post::srq_receive);
    srq.receives.publish();
    if (error) *bad = wr;
    return error;
}

}  // namespace

// Providers for ConnectX differ: some take a request too early, and keep it until the QP is ready.
// rdma-core's own tests insist on an error once the program has moved the QP back to RESET.
int check_early_send(Qp& qp) {
    constexpr const char* kText = "post send to QP {}: it is in {}, not yet RTS";
    const ibv_qp_state state = qp.state();
    if (state >= IBV_QPS_RTS) return 0;
    const char* name = std::array{"RESET", "INIT", "RTR"}[state];
    if (state == IBV_QPS_RESET && qp.was_reset)
        return qp.owner->fail_verb(EINVAL, kText, qp.qp_base.qp_num, name);
    if (!std::exchange(qp.early_send_explained, true))
        tolerate(*qp.owner, kText, qp.qp_base.qp_num, name);
    return 0;
}

void add_post_ops(Context& context) {
    ibv_context_ops& ops = context.context.ops;
    ops.post_send = post_sends;
    ops.bind_mw = bind_window;
    ops.post_recv = post_receives;
    ops.post_srq_recv = post_shared_receives;
}

}  // namespace uroce::verbs
