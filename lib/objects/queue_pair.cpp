#include "objects/queue_pair.hpp"

#include "base/best_effort.hpp"
#include "base/text.hpp"
#include "objects/unresolved.hpp"
#include "transport/qp_transitions.hpp"

namespace uroce::objects {

std::string_view name_of(ibv_qp_type type) {
    switch (type) {
    case IBV_QPT_RC: return "RC";
    case IBV_QPT_UC: return "UC";
    case IBV_QPT_UD: return "UD";
    case IBV_QPT_XRC_SEND: return "XRC_SEND";
    default: return "XRC_RECV";
    }
}

QueuePair::QueuePair(Device& device, unsigned worker, transport::QpSetup setup,
                     const Listener& first)
    : device(device),
      listeners_{first},
      qp(device.queue(worker).engine().environment(), worker, completed(std::move(setup))) {
    device.qps[qp.number] = this;
    ++device.qps_on_worker[worker];
    device.tables().qps.insert(qp);
}

QueuePair::~QueuePair() {
    if (!stopped_) stop(std::array{this});
    device.services.faults.forget(connection_);
    --device.qps_on_worker[qp.engine];
    device.qps.erase(qp.number);
}

abi::CompletionCounts QueuePair::end() {
    stop(std::array{this});
    return qp.progress().completions;
}

void QueuePair::end_all(EndingQps qps) {
    constexpr size_t kMostInOneTurn = 512;
    std::vector<QueuePair*> batch;
    for (const auto& pair : qps) {
        batch.push_back(pair.get());
        if (batch.size() == kMostInOneTurn || pair == qps.back()) stop(std::exchange(batch, {}));
    }
    qps.clear();
}

void QueuePair::stop(std::span<QueuePair* const> qps) {
    Device& device = qps.front()->device;
    for (QueuePair* pair : qps) {
        for (const wire::Gid& group : pair->groups_) device.detach(group, pair->qp);
        device.tables().qps.erase(pair->qp.number);
        pair->stopped_ = true;
    }
    for (worker::Worker& worker : device.services.workers)
        device.on_worker(worker.index, [&](transport::Engine& engine) {
            for (QueuePair* pair : qps)
                if (pair->qp.engine == worker.index) engine.remove(pair->qp);
        });
}

transport::QpSetup QueuePair::completed(transport::QpSetup setup) {
    setup.number = device.tables().qps.next_number();
    setup.raise = [this](ibv_event_type event) { raise(event); };
    setup.explain = [this](abi::Blame blame, const std::string& text) { explain(blame, text); };
    return setup;
}

void QueuePair::raise(ibv_event_type event) const {
    for (const Listener& listener : listeners_) best_effort([&] { listener.events->post(event); });
}

void QueuePair::explain(abi::Blame blame, const std::string& text) const {
    for (const Listener& listener : listeners_)
        device.services.explanations.add(listener.owner, blame, text);
}

void QueuePair::add_listener(const Listener& listener) {
    device.on_worker(qp.engine, [&](transport::Engine&) { listeners_.push_back(listener); });
}

void QueuePair::remove_listener(const EventSource& events) {
    device.on_worker(qp.engine, [&](transport::Engine&) {
        std::erase_if(listeners_, [&](const Listener& each) { return each.events == &events; });
    });
}

abi::ModifyQp::Reply QueuePair::modify(ibv_qp_attr attributes, uint32_t mask) {
    // Programs give both halves of XRC the attributes of RC, and Linux drops those that don't
    // apply.
    if (qp.type() == IBV_QPT_XRC_SEND) mask &= ~(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    if (qp.type() == IBV_QPT_XRC_RECV)
        mask &= ~(IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY);
    const std::vector<std::string> fitted =
        transport::fit_attributes(attributes, mask, device.active_mtu());
    // The worker checks again, but a wrong call should not wait for a neighbor first.
    transport::check_modify(qp.number, qp.type(), qp.state(), attributes, mask,
                            device.active_mtu());
    const uint64_t most_reads = device.limits().max_qp_rd_atom;
    if (mask & IBV_QP_MAX_QP_RD_ATOMIC)
        check_at_most("max_rd_atomic", attributes.max_rd_atomic, "max_qp_rd_atom", most_reads);
    if (mask & IBV_QP_MAX_DEST_RD_ATOMIC)
        check_at_most("max_dest_rd_atomic", attributes.max_dest_rd_atomic, "max_qp_rd_atom",
                      most_reads);

    transport::Modification change{attributes, mask};
    const uint32_t peer = mask & IBV_QP_DEST_QPN ? attributes.dest_qp_num : connection_.peer_qpn;
    if (mask & IBV_QP_AV) change.path = resolve(attributes.ah_attr, peer);
    if (mask & IBV_QP_ALT_PATH) change.alternate_path = resolve(attributes.alt_ah_attr, peer);
    abi::ModifyQp::Reply progress{};
    device.on_worker(qp.engine, [&](transport::Engine& engine) {
        engine.modify(qp, change);
        progress = qp.progress();
    });
    note_connection(change);
    for (const std::string& text : fitted)
        explain(abi::Blame::program, fmt::format("modify QP {}: {}", qp.number, text));
    return progress;
}

addressing::Path QueuePair::resolve(const ibv_ah_attr& vector, uint32_t peer_qpn) {
    const uint32_t label = wire::flow_label_from_qpns(wire::Qpn{qp.number}, wire::Qpn{peer_qpn});
    addressing::Path path;
    try {
        if (wire::Gid::from_bytes(vector.grh.dgid.raw).is_multicast())
            fail(EINVAL, "a connection cannot lead to a multicast group");
        // The QP's port stands for that of its address vector, which programs often leave 0.
        ibv_ah_attr on_port = vector;
        on_port.port_num = std::max<uint8_t>(vector.port_num, 1);
        path = device.resolve(on_port, wire::udp_port_from_flow_label(label));
    } catch (const Error& error) {
        fail_naming_call(error.code(), "modify QP {}: {}", qp.number, error.what());
    }
    if (path.next_hop->target == 0) throw Unresolved{path};
    return path;
}

void QueuePair::note_connection(const transport::Modification& change) {
    if (qp.type() == IBV_QPT_UD || !(change.mask & (IBV_QP_RQ_PSN | IBV_QP_SQ_PSN))) return;
    fault::Injector& faults = device.services.faults;
    faults.forget(connection_);
    const ibv_qp_attr& attributes = change.attributes;
    if (change.mask & IBV_QP_RQ_PSN)
        connection_ = {.device = device.name(),
                       .qpn = qp.number,
                       .peer = change.path.envelope.destination,
                       .peer_qpn = attributes.dest_qp_num,
                       .first_received = wire::Psn(attributes.rq_psn)};
    if (change.mask & IBV_QP_SQ_PSN) connection_.first_sent = wire::Psn(attributes.sq_psn);
    faults.note(connection_);
}

ibv_qp_attr QueuePair::query() {
    ibv_qp_attr attributes{};
    device.on_worker(qp.engine,
                     [&](transport::Engine&) { attributes = transport::Engine::query(qp); });
    return attributes;
}

void QueuePair::force_error(const std::string& rule) {
    device.on_worker(qp.engine, [&](transport::Engine& engine) {
        if (qp.state() == IBV_QPS_RESET || qp.state() == IBV_QPS_ERR) return;
        explain(abi::Blame::elsewhere,
                fmt::format("QP {} was put in the error state by fault rule {}", qp.number,
                            quote(rule)));
        raise(IBV_EVENT_QP_FATAL);
        engine.modify(qp, {.attributes = {.qp_state = IBV_QPS_ERR}, .mask = IBV_QP_STATE});
    });
}

void QueuePair::attach(const wire::Gid& group) {
    if (qp.type() != IBV_QPT_UD)
        fail(EINVAL, "QP {} is {}; only UD has multicast", qp.number, name_of(qp.type()));
    if (groups_.contains(group)) return;
    device.attach(group, qp);
    groups_.insert(group);
}

void QueuePair::detach(const wire::Gid& group) {
    if (!groups_.erase(group))
        fail_naming_call(EINVAL, "ibv_detach_mcast: QP {} is not attached to {}", qp.number,
                         group.to_string());
    device.detach(group, qp);
}

}  // namespace uroce::objects
