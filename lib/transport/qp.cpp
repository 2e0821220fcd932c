#include "transport/qp.hpp"

#include <utility>

#include "transport/congestion.hpp"
#include "transport/explain.hpp"
#include "transport/qp_transitions.hpp"
#include "wire/ecn.hpp"

namespace uroce::transport {
namespace {

bool came_along(const addressing::Path& path, const wire::Envelope& arrived) {
    const wire::Envelope& ours = path.envelope;
    return arrived.source == ours.destination && arrived.destination == ours.source &&
           arrived.network == ours.network && arrived.ethernet.vlan == ours.ethernet.vlan;
}

}  // namespace

QpContext::QpContext(Environment& env, QpSetup setup)
    : env(env), setup(std::move(setup)), service(abi::service_of(this->setup.type)) {}

void QpContext::drop(Counter reason, const wire::Packet& packet) {
    ++env.counters[reason];
    ++counters.dropped_pkts;
    explain::dropped(*this, reason, packet);
}

void QpContext::break_down(Breakdown cause) {
    if (state() == IBV_QPS_ERR) return;
    (cause == Breakdown::cq_overrun ? explain::cq_overrun : explain::corrupt_send_queue)(*this);
    set_state(IBV_QPS_ERR);
    setup.raise(IBV_EVENT_QP_FATAL);
}

void QpContext::migrate() {
    // A swap, so that the old path is not freed on the data path.
    std::swap(path, alternate_path);
    std::swap(attributes.ah_attr, attributes.alt_ah_attr);
    std::swap(attributes.timeout, attributes.alt_timeout);
    attributes.path_mig_state = IBV_MIG_MIGRATED;
    setup.raise(IBV_EVENT_PATH_MIG);
}

Qp::Qp(Environment& env, unsigned engine, QpSetup setup)
    : number(setup.number),
      engine(engine),
      context_(env, std::move(setup)),
      requester_(context_),
      responder_(context_) {
    Timers source;
    idle_timer_ = source.extract(source.emplace(kNever, this));
}

void Qp::modify(const Modification& change) {
    const Environment& env = context_.env;
    const ibv_qp_state from = state();
    const ibv_qp_state to =
        check_modify(number, type(), from, change.attributes, change.mask, env.tables.active_mtu);
    if (from == IBV_QPS_SQD && to == IBV_QPS_SQD && !requester_.is_drained())
        fail_naming_call(EINVAL, "modify QP {} SQD to SQD: the send queue is still draining",
                         number);
    if (change.mask & IBV_QP_PATH_MIG_STATE) check_migration(change);

    ibv_qp_attr& attributes = context_.attributes;
    const bool was_armed = attributes.path_mig_state == IBV_MIG_ARMED;
    copy_attributes(attributes, change.attributes, change.mask);
    if (change.mask & IBV_QP_AV) context_.path = with_ecn(change.path, env.tables);
    if (change.mask & IBV_QP_ALT_PATH)
        context_.alternate_path = with_ecn(change.alternate_path, env.tables);
    if (change.mask & IBV_QP_RATE_LIMIT) context_.pacer.set_limit(attributes.rate_limit, env.now);
    if (attributes.path_mig_state == IBV_MIG_REARM) {
        attributes.path_mig_state = IBV_MIG_ARMED;
        peer_is_armed_ = false;
    }
    if (was_armed && attributes.path_mig_state == IBV_MIG_MIGRATED) context_.migrate();

    context_.set_state(to);
    reports_drain_ = to == IBV_QPS_SQD && (change.mask & IBV_QP_EN_SQD_ASYNC_NOTIFY) &&
                     attributes.en_sqd_async_notify;
    if (to == IBV_QPS_RESET) {
        responder_.stop();
        attributes = {};
        context_.path = context_.alternate_path = {};
        context_.pacer = {};
        established_ = false;
        requester_.reset();
        responder_.reset();
    } else if (to == IBV_QPS_RTR) {
        responder_.start(wire::Psn(attributes.rq_psn));
    } else if (to == IBV_QPS_RTS && from == IBV_QPS_RTR) {
        requester_.start(wire::Psn(attributes.sq_psn));
    } else if (to == IBV_QPS_RTS && from != IBV_QPS_RTS) {
        requester_.resume();
        responder_.resume();
    } else if (to == IBV_QPS_ERR && from != IBV_QPS_ERR) {
        responder_.stop();
    }
}

void Qp::check_migration(const Modification& change) const {
    if (change.attributes.path_mig_state != IBV_MIG_MIGRATED && !(change.mask & IBV_QP_ALT_PATH) &&
        !context_.alternate_path.next_hop)
        fail_naming_call(EINVAL, "modify QP {}: there is no alternate path to arm", number);
}

ibv_qp_attr Qp::query() {
    ibv_qp_attr attributes = context_.attributes;
    attributes.qp_state = attributes.cur_qp_state = state();
    attributes.sq_draining = state() == IBV_QPS_SQD && !requester_.is_drained();
    attributes.sq_psn = requester_.next_psn().value();
    attributes.rq_psn = responder_.expected_psn().value();
    return attributes;
}

abi::ModifyQp::Reply Qp::progress() {
    return {requester_.queue().retired(), responder_.receives().own_queue().taken(),
            context_.completions};
}

void Qp::notify_of_unpolled() {
    for (CompletionQueue* queue : {context_.setup.send_cq, responder_.receives().cq()})
        if (queue) queue->notify_of_unpolled(engine);
}

void Qp::receive(const wire::Packet& packet, uint8_t gid_index) {
    const wire::OpcodeInfo& info = wire::describe(packet.headers.opcode);
    ++context_.counters.rcvd_pkts;
    context_.counters.rcvd_bytes += wire::frame_size(packet);
    if (!admits(packet, info)) return;
    if (info.kind == wire::Kind::cnp) return react_to_cnp(context_);
    if (wire::ecn_of(packet.envelope.traffic_class) == wire::Ecn::congested)
        notify_of_congestion(context_, packet);
    if (info.is_response()) return requester_.receive(packet, info);

    if (state() == IBV_QPS_RTR && type() != IBV_QPT_UD && !std::exchange(established_, true))
        context_.setup.raise(IBV_EVENT_COMM_EST);
    responder_.receive({packet, info, gid_index});
}

bool Qp::admits(const wire::Packet& packet, const wire::OpcodeInfo& info) {
    const auto drop = [&](Counter reason) {
        context_.drop(reason, packet);
        return false;
    };
    if (!serves(packet.headers.opcode, info)) return drop(Counter::rx_drop_wrong_service);
    if (state() < IBV_QPS_RTR || state() == IBV_QPS_ERR) return drop(Counter::rx_drop_qp_not_ready);
    if (!wire::matches_default_pkey(packet.headers.pkey)) return drop(Counter::rx_drop_pkey);
    if (type() == IBV_QPT_UD) return true;
    // A CNP never has the MigReq bit, so it says nothing of migration.
    const bool on_path = info.kind == wire::Kind::cnp ? came_along(context_.path, packet.envelope)
                                                      : follows_path(packet);
    return on_path || drop(Counter::rx_drop_wrong_path);
}

bool Qp::serves(wire::Opcode opcode, const wire::OpcodeInfo& info) const {
    if (wire::service_of(opcode) != context_.service)
        return info.kind == wire::Kind::cnp && type() != IBV_QPT_UD;
    if (type() == IBV_QPT_XRC_SEND) return info.is_response();
    // A reliable responder answers an unknown opcode with a NAK. The others can't.
    return info.kind != wire::Kind::unknown || context_.is_reliable();
}

// Also follows a peer that has migrated. Where the two paths look alike, only the MigReq bit's
// return shows that.
bool Qp::follows_path(const wire::Packet& packet) {
    const bool primary = came_along(context_.path, packet.envelope);
    if (context_.attributes.path_mig_state != IBV_MIG_ARMED) return primary;

    peer_is_armed_ |= !packet.headers.migrated;
    if (!packet.headers.migrated || (primary && !peer_is_armed_)) return primary;
    if (came_along(context_.alternate_path, packet.envelope)) {
        context_.migrate();
        return true;
    }
    if (std::exchange(peer_is_armed_, false)) {
        explain::bad_migration(context_, packet);
        context_.setup.raise(IBV_EVENT_PATH_MIG_ERR);
    }
    return primary;
}

bool Qp::transmit(unsigned quantum) {
    if (context_.pacer.is_active()) [[unlikely]]
        return transmit_paced(quantum);
    const bool responses_remain = responder_.transmit(quantum);
    return requester_.transmit(quantum) || responses_remain;
}

bool Qp::transmit_paced(unsigned quantum) {
    responder_.send_acknowledgement();
    for (; quantum > 0 && context_.env.can_send() && !is_held_by_pacer() && has_work(); --quantum) {
        const uint64_t before = context_.counters.sent_bytes;
        responder_.transmit(1);
        requester_.transmit(1);
        context_.pacer.charge(context_.counters.sent_bytes - before, context_.env.now);
    }
    return has_work();
}

void Qp::on_copies_done() {
    requester_.complete_finished();
    if (state() == IBV_QPS_ERR) responder_.receives().flush();
    if (reports_drain_ && state() == IBV_QPS_SQD && requester_.is_drained()) {
        reports_drain_ = false;
        context_.env.completions.publish();
        context_.setup.raise(IBV_EVENT_SQ_DRAINED);
    }
}

bool Qp::request_doorbell() {
    SendQueue& sends = requester_.queue();
    if (sends.ring()) sends.ring().header().doorbell_wanted = 1;
    if (state() == IBV_QPS_SQE) return !sends.has_new();
    if (state() != IBV_QPS_ERR) return !has_work();

    // Now receives need us too, to flush them.
    ReceiveQueue& receives = responder_.receives().own_queue();
    if (receives.ring()) receives.ring().header().doorbell_wanted = 1;
    return !sends.has_new() && receives.posted() == 0;
}

}  // namespace uroce::transport
