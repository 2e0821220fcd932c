// Owners for librdmacm's objects, and the steps of a connection. Every failure throws.
#pragma once

#include <arpa/inet.h>
#include <rdma/rdma_cma.h>

#include "verbs.hpp"

namespace rdmacm {

using verbs::must;

inline void destroy_id(rdma_cm_id* id) {
    if (id->qp) rdma_destroy_qp(id);
    rdma_destroy_id(id);
}
using Channel = std::unique_ptr<rdma_event_channel, verbs::Destroy<rdma_destroy_event_channel>>;
using Id = std::unique_ptr<rdma_cm_id, verbs::Destroy<destroy_id>>;

inline constexpr int kTimeoutMs = 30000;

inline Channel create_channel() {
    return Channel(must(rdma_create_event_channel(), "create an event channel"));
}

inline Id create_id(rdma_event_channel* channel, rdma_port_space space = RDMA_PS_TCP) {
    rdma_cm_id* id = nullptr;
    must(rdma_create_id(channel, &id, nullptr, space), "create an id");
    return Id(id);
}

// Takes the next event, which must be of this type, and returns its id.
inline rdma_cm_id* expect(rdma_event_channel* channel, rdma_cm_event_type type) {
    rdma_cm_event* event = nullptr;
    must(rdma_get_cm_event(channel, &event), "get an event");
    const rdma_cm_event seen = *event;
    rdma_ack_cm_event(event);
    if (seen.event == type) return seen.id;
    if (seen.event == RDMA_CM_EVENT_TIMEWAIT_EXIT) return expect(channel, type);
    uroce::fail(EPROTO, "got {} with status {} in place of {}", rdma_event_str(seen.event),
                seen.status, rdma_event_str(type));
}

// On every address. Port 0 picks a free one.
inline Id listen(rdma_event_channel* channel, in_port_t port = 0,
                 rdma_port_space space = RDMA_PS_TCP) {
    Id id = create_id(channel, space);
    sockaddr_in any{.sin_family = AF_INET, .sin_port = port};
    must(rdma_bind_addr(id.get(), reinterpret_cast<sockaddr*>(&any)), "bind");
    must(rdma_listen(id.get(), 0), "listen");
    return id;
}

// Returns an id whose ADDR_RESOLVED event is on its way.
inline Id resolve(rdma_event_channel* channel, in_port_t port, const char* ip = "127.0.0.1",
                  rdma_port_space space = RDMA_PS_TCP) {
    Id id = create_id(channel, space);
    sockaddr_in peer{.sin_family = AF_INET, .sin_port = port, .sin_addr = {inet_addr(ip)}};
    must(rdma_resolve_addr(id.get(), nullptr, reinterpret_cast<sockaddr*>(&peer), kTimeoutMs),
         "resolve the address");
    return id;
}

inline Id find_route(rdma_event_channel* channel, in_port_t port, const char* ip = "127.0.0.1",
                     rdma_port_space space = RDMA_PS_TCP) {
    Id id = resolve(channel, port, ip, space);
    expect(channel, RDMA_CM_EVENT_ADDR_RESOLVED);
    must(rdma_resolve_route(id.get(), kTimeoutMs), "resolve the route");
    expect(channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
    return id;
}

// With no CQ, librdmacm makes the QP its own.
inline void create_qp(rdma_cm_id* id, ibv_cq* cq = nullptr) {
    ibv_qp_init_attr attributes{
        .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC};
    must(rdma_create_qp(id, nullptr, &attributes), "create a QP");
}

}  // namespace rdmacm
