// What a program asks of a connection.
#include <algorithm>

#include "cm/manager.hpp"

namespace uroce::cm {
namespace {

constexpr uint8_t kMaxRetryCount = 7;

void copy_private_data(const auto& from, wire::MutableBytes to) {
    if (from.private_data_len > to.size()) {
        fail(EINVAL, "{} bytes of private data are more than the {} that fit",
             from.private_data_len, to.size());
    }
    std::copy_n(from.private_data, from.private_data_len, to.begin());
}

void fill_request_data(const Id& id, const rdma_ucm_conn_param& from, wire::MutableBytes to) {
    IpHeader{id.local.ip, id.local.port, id.remote.ip}.write(to);
    copy_private_data(from, to.subspan(IpHeader::kSize));
}

// What a REQ and a REP both say of their sender.
void fill_qp_parameters(auto& message, const rdma_ucm_conn_param& parameters) {
    message.qpn = wire::Qpn{parameters.qp_num & wire::kMask24};
    message.responder_resources = parameters.responder_resources;
    message.initiator_depth = parameters.initiator_depth;
    message.flow_control = parameters.flow_control;
    message.rnr_retry_count = std::min(parameters.rnr_retry_count, kMaxRetryCount);
    message.srq = parameters.srq;
}

PathRecord path_of(const Id& id) {
    return {.local_lid = kPermissiveLid,
            .remote_lid = kPermissiveLid,
            .local_gid = id.route->source.gid,
            .remote_gid = id.route->destination,
            .flow_label = id.route->flow_label,
            .traffic_class = id.route->traffic_class,
            .hop_limit = id.route->hop_limit,
            .service_level = id.route->service_level,
            .ack_timeout = ack_timeout_for(id.packet_life_time, kAckDelay)};
}

Ece ece_of(const auto& command) {
    return {command.ece.vendor_id & wire::kMask24, command.ece.attr_mod};
}

Rep make_reply(const Id& id, const rdma_ucm_accept& command, uint64_t guid) {
    const rdma_ucm_conn_param& parameters = command.conn_param;
    Rep rep{.starting_psn = id.negotiated.receive_psn,
            .ece = ece_of(command),
            .target_ack_delay = kAckDelay,
            .guid = guid};
    fill_qp_parameters(rep, parameters);
    if (id.qp_type == IBV_QPT_XRC_RECV) {
        rep.xrc_qpn = std::exchange(rep.qpn, {});
        rep.initiator_depth = 0;
        rep.flow_control = false;
        rep.srq = true;
    }
    copy_private_data(parameters, rep.private_data);
    return rep;
}

}  // namespace

void Manager::connect(Id& id, const rdma_ucm_connect& command, Time now) {
    const rdma_ucm_conn_param& parameters = command.conn_param;
    require(id, {State::route_resolved});
    if (!parameters.valid) fail(EINVAL, "the parameters are missing");
    if (id.is_datagram()) {
        SidrReq req{.service_id = id.service_id(id.remote.port)};
        fill_request_data(id, parameters, req.private_data);
        id.comm = protocol_.send_sidr_req(*id.route, req, now);
    } else {
        Req req = make_request(id, parameters);
        req.ece = ece_of(command);
        id.negotiated.receive_psn = req.starting_psn;
        id.negotiated.responder_resources = req.responder_resources;
        id.negotiated.retry_count = std::min(parameters.retry_count, kMaxRetryCount);
        id.comm = protocol_.connect(*id.route, req, now);
    }
    connected_ids_[id.comm] = id.handle;
    id.state = State::connecting;
}

Req Manager::make_request(const Id& id, const rdma_ucm_conn_param& parameters) {
    if (id.qp_type != IBV_QPT_RC && id.qp_type != IBV_QPT_UC && id.qp_type != IBV_QPT_XRC_SEND)
        fail(EINVAL, "only an id for RC, UC, UD or XRC sending can connect");
    Req req{.service_id = id.service_id(id.remote.port),
            .guid = host_.device(id.route->source.device).guid,
            .remote_cm_timeout = kResponseTimeout,
            .transport = id.qp_type == IBV_QPT_UC ? Transport::uc : Transport::rc,
            .starting_psn = static_cast<uint32_t>(random_() & wire::kMask24),
            .local_cm_timeout = kResponseTimeout,
            .retry_count = std::min(parameters.retry_count, kMaxRetryCount),
            .mtu_code = static_cast<uint8_t>(id.mtu.code()),
            .max_cm_retries = kMaxRetries,
            .primary = path_of(id)};
    fill_qp_parameters(req, parameters);
    if (id.qp_type == IBV_QPT_XRC_SEND) {
        // As in Linux, the REQ of an XRC send QP leaves these fields 0.
        req.transport = Transport::extended;
        req.extended_transport = kExtendedXrc;
        req.responder_resources = req.retry_count = req.rnr_retry_count = 0;
        req.srq = false;
    }
    fill_request_data(id, parameters, req.private_data);
    return req;
}

// librdmacm also gives this command on the active side, where it sends the RTU.
void Manager::accept(Id& id, const rdma_ucm_accept& command, Time now) {
    require(id, {State::requested, State::replied});
    if (id.state == State::replied) {
        protocol_.send_rtu(id.comm);
    } else {
        try {
            send_reply(id, command, now);
        } catch (const Error&) {
            // librdmacm has given up the QP by now, so the peer must not be left waiting.
            reject(id, {}, now);
            throw;
        }
        id.cookie = command.uid;
    }
    id.state = State::connected;
}

void Manager::send_reply(Id& id, const rdma_ucm_accept& command, Time now) {
    const rdma_ucm_conn_param& parameters = command.conn_param;
    if (!parameters.valid) fail(EINVAL, "the parameters are missing");
    if (id.is_datagram()) {
        SidrRep rep{.qpn = wire::Qpn{parameters.qp_num & wire::kMask24}, .qkey = kUdpQkey};
        copy_private_data(parameters, rep.private_data);
        protocol_.send_sidr_rep(id.comm, rep, now);
    } else {
        const Rep rep = make_reply(id, command, host_.device(id.route->source.device).guid);
        protocol_.accept(id.comm, rep, now);
        id.negotiated.responder_resources = rep.responder_resources;
        id.negotiated.initiator_depth = rep.initiator_depth;
    }
}

void Manager::reject(Id& id, const rdma_ucm_reject& command, Time now) {
    require(id, {State::connecting, State::requested, State::replied, State::connected});
    const Reason reason = command.reason ? Reason{command.reason} : Reason::consumer;
    if (reason != Reason::consumer && reason != Reason::vendor_option)
        fail(EINVAL, "a program cannot give reason {}", command.reason);
    if (id.is_datagram()) {
        SidrRep rep{.status = SidrStatus::rejected};
        copy_private_data(command, rep.private_data);
        protocol_.send_sidr_rep(id.comm, rep, now);
    } else {
        Rej rej{.reason = reason};
        copy_private_data(command, rej.private_data);
        protocol_.reject(id.comm, rej, now);
    }
    id.state = State::ended;
}

// Both ends call this, in either order, and often more than once.
void Manager::disconnect(Id& id, Time now) {
    if (id.state < State::connecting) require(id, {State::connected});
    protocol_.disconnect(id.comm, now);
}

void Manager::notify(Id& id, uint32_t event, Time now) {
    // There is no alternate path to change to.
    if (event == IBV_EVENT_PATH_MIG && protocol_.is_established(id.comm)) return;
    if (event != IBV_EVENT_COMM_EST) fail(EINVAL, "event {} is not IBV_EVENT_COMM_EST", event);
    require(id, {State::connected});
    protocol_.establish(id.comm, now);
}

}  // namespace uroce::cm
