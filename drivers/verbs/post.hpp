// What ibv_post_send and the ibv_wr_* functions share, beside the ring.
#pragma once

#include "verbs/objects.hpp"

namespace uroce::verbs {

[[gnu::cold]] int check_early_send(Qp& qp);

// Takes the send lock, whether or not it returns an error.
inline int start_sends(Qp& qp) {
    qp.send_lock.lock();
    if (qp.owner->is_dead()) return EIO;
    if (qp.state() < IBV_QPS_RTS)
        if (const int error = check_early_send(qp)) return error;
    return qp.owner->consult(abi::Post::send);
}

inline void finish_sends(Qp& qp) {
    const bool ring = qp.sends.publish_needs_doorbell(qp.state() == IBV_QPS_RTS);
    qp.send_lock.unlock();
    if (ring) qp.owner->ring(qp.worker, qp.qp_base.qp_num);
}

// Of the request that is being built. The worker judges the handle, but knows only its own
// device's.
inline int set_destination(Qp& qp, ibv_ah* ah, uint32_t qpn, uint32_t qkey) {
    if (!ah) return qp.sends.fail_post(EINVAL, "a datagram has no address handle");
    if (ah->context->device != qp.qp_base.context->device)
        return qp.sends.fail_post(EINVAL, "the address handle belongs to another device");
    qp.sends.wqe().datagram = {ours<Ah>(ah).key, qpn, qkey};
    return 0;
}

}  // namespace uroce::verbs
