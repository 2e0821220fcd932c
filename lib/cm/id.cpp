#include "cm/id.hpp"

#include <algorithm>

#include "abi/flush.hpp"

namespace uroce::cm {
namespace {

using State = Id::State;

constexpr uint8_t kPort = 1;

ib_user_path_rec path_record(const Id& id) {
    constexpr uint8_t kExactly = 2;
    ib_user_path_rec path{.pkey = htobe16(wire::kDefaultPkey)};
    std::ranges::copy(id.route->source.gid.bytes, path.sgid);
    std::ranges::copy(id.route->destination.bytes, path.dgid);
    if (id.state < State::route_resolved) return path;
    path.flow_label = htobe32(id.route->flow_label);
    path.reversible = 1;
    path.mtu = id.mtu.code();
    path.hop_limit = id.route->hop_limit;
    path.traffic_class = id.route->traffic_class;
    path.numb_path = 1;
    path.sl = id.route->service_level;
    path.mtu_selector = path.rate_selector = path.packet_life_time_selector = kExactly;
    path.packet_life_time = id.packet_life_time;
    return path;
}

void set_initial(const Id& id, ib_uverbs_qp_attr& qp) {
    qp.qp_attr_mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
    qp.qp_attr_mask |= id.is_datagram() ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;
    if (id.is_datagram()) {
        qp.qkey = kUdpQkey;
    } else if (id.state >= State::connecting) {
        qp.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
        if (id.negotiated.responder_resources > 0)
            qp.qp_access_flags |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC |
                                  abi::kAccessFlushGlobal | abi::kAccessFlushPersistent;
    }
}

void set_ready_to_receive(const Id& id, ib_uverbs_qp_attr& qp) {
    qp.qp_attr_mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    qp.ah_attr = address_vector(*id.route);
    qp.path_mtu = id.mtu.code();
    qp.dest_qp_num = value(id.negotiated.remote_qpn);
    qp.rq_psn = id.negotiated.receive_psn;
    if (id.qp_type == IBV_QPT_RC || id.qp_type == IBV_QPT_XRC_RECV) {
        qp.qp_attr_mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        qp.max_dest_rd_atomic = id.negotiated.responder_resources;
    }
}

void set_ready_to_send(const Id& id, ib_uverbs_qp_attr& qp) {
    qp.qp_attr_mask = IBV_QP_STATE | IBV_QP_SQ_PSN;
    qp.sq_psn = id.negotiated.send_psn;
    if (id.qp_type == IBV_QPT_UC) return;
    qp.qp_attr_mask |= IBV_QP_TIMEOUT;
    qp.timeout = id.ack_timeout.value_or(id.negotiated.ack_timeout);
    if (id.qp_type == IBV_QPT_XRC_RECV) return;
    qp.qp_attr_mask |= IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    qp.retry_cnt = id.negotiated.retry_count;
    qp.rnr_retry = id.negotiated.rnr_retry_count;
    qp.max_rd_atomic = id.negotiated.initiator_depth;
}

}  // namespace

const char* describe(State state) {
    switch (state) {
    case State::idle: return "has no address";
    case State::bound: return "is bound";
    case State::listening: return "is listening";
    case State::resolving: return "is resolving an address";
    case State::address_resolved: return "has resolved its address but not its route";
    case State::route_resolved: return "has resolved its route but not connected";
    case State::connecting: return "is waiting for the peer's reply";
    case State::requested: return "holds a request to accept or reject";
    case State::replied: return "holds a reply to confirm or reject";
    case State::connected: return "is connected";
    case State::ended: break;
    }
    return "was rejected, disconnected or not answered";
}

ib_uverbs_ah_attr address_vector(const Route& route) {
    ib_uverbs_ah_attr vector{.grh = {.flow_label = route.flow_label,
                                     .sgid_index = route.source.gid_index,
                                     .hop_limit = route.hop_limit,
                                     .traffic_class = route.traffic_class},
                             .sl = route.service_level,
                             .is_global = 1,
                             .port_num = kPort};
    std::ranges::copy(route.destination.bytes, vector.grh.dgid);
    return vector;
}

rdma_ucm_query_route_resp query_route(const Id& id, Host& host) {
    // Without a device index, librdmacm finds the device by its GUID.
    rdma_ucm_query_route_resp response{.src_addr = id.local.to_sockaddr(),
                                       .dst_addr = id.remote.to_sockaddr(),
                                       .ibdev_index = UINT32_MAX};
    if (!id.route) return response;
    response.node_guid = htobe64(host.device(id.route->source.device).guid);
    response.port_num = kPort;
    response.num_paths = id.state >= State::route_resolved;
    response.ib_route[0] = path_record(id);
    return response;
}

ib_uverbs_qp_attr qp_attributes(const Id& id, uint32_t qp_state) {
    ib_uverbs_qp_attr qp{.qp_state = qp_state, .port_num = kPort};
    if (!id.route || (id.state == State::ended && !id.is_datagram())) return qp;
    const bool knows_peer = id.state >= State::requested;
    if (qp_state == IBV_QPS_INIT || id.is_datagram() || id.state < State::connecting)
        set_initial(id, qp);
    else if (qp_state == IBV_QPS_RTR && knows_peer)
        set_ready_to_receive(id, qp);
    else if (qp_state == IBV_QPS_RTS && knows_peer)
        set_ready_to_send(id, qp);
    return qp;
}

}  // namespace uroce::cm
