#include "cm/events.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "cm/id.hpp"

namespace uroce::cm {
namespace {

// No message says how much of its private data is in use, so the program gets all of it.
void set_private_data(auto& parameters, wire::Bytes data) {
    std::ranges::copy(data, parameters.private_data);
    parameters.private_data_len = data.size();
}

// The two depths swap: the peer's initiator depth is what the reader needs as responder resources.
Event make_offer_event(EventType type, const auto& message, wire::Qpn qpn, wire::Bytes data) {
    Event event = make_event(type);
    event.param.conn = {.qp_num = value(qpn),
                        .srq = message.srq,
                        .responder_resources = message.initiator_depth,
                        .initiator_depth = message.responder_resources,
                        .flow_control = message.flow_control,
                        .rnr_retry_count = message.rnr_retry_count};
    event.ece = {message.ece.vendor_id, message.ece.options};
    set_private_data(event.param.conn, data);
    return event;
}

Event make_address_event(EventType type, const Route& route, wire::Qpn qpn, uint32_t qkey) {
    Event event = make_event(type);
    event.param.ud = {.qp_num = value(qpn), .qkey = qkey, .ah_attr = address_vector(route)};
    return event;
}

const char* meaning(Reason reason) {
    switch (reason) {
    case Reason::no_resources: return "the peer is out of resources";
    case Reason::timeout: return "the peer gave up waiting";
    case Reason::invalid_comm_id: return "the peer no longer knows the connection";
    case Reason::invalid_service_id: return "nothing listens there";
    case Reason::invalid_transport: return "the peer does not know this type of QP";
    case Reason::stale_connection: return "one of the QPs still counts as connected";
    case Reason::invalid_gid: return "the peer does not have the GID that the request names";
    case Reason::invalid_mtu: return "the peer's MTU is smaller than the path's";
    case Reason::consumer:
        return "the peer's program rejected it, destroyed its id, ended, or listens for another "
               "address or type of QP";
    case Reason::vendor_option: return "the peer's program does not support the vendor's options";
    }
    return "the peer's connection manager refused";
}

}  // namespace

Event make_event(EventType type, int status) {
    Event event;
    std::memset(&event, 0, sizeof event);
    event.event = static_cast<uint32_t>(type);
    event.status = status;
    return event;
}

Event make_event(const abi::CmWriteEvent& written) {
    Event event = make_event(EventType{written.event}, static_cast<int>(written.status));
    std::memcpy(&event.param, &written.argument, sizeof written.argument);
    return event;
}

Event make_event(const Req& req) {
    Event event = make_offer_event(EventType::connect_request, req, req.qpn,
                                   wire::Bytes(req.private_data).subspan(IpHeader::kSize));
    event.param.conn.retry_count = req.retry_count;
    return event;
}

Event make_event(const Rep& rep) {
    return make_offer_event(EventType::connect_response, rep, rep.either_qpn(), rep.private_data);
}

Event make_event(const Rej& rej) {
    Event event = make_event(EventType::rejected, static_cast<int>(rej.reason));
    set_private_data(event.param.conn, rej.private_data);
    return event;
}

Event make_event(const SidrReq& req) {
    Event event = make_event(EventType::connect_request);
    set_private_data(event.param.ud, wire::Bytes(req.private_data).subspan(IpHeader::kSize));
    return event;
}

Event make_event(const SidrRep& rep, const Route& route) {
    Event event = rep.status == SidrStatus::success
                      ? make_address_event(EventType::established, route, rep.qpn, rep.qkey)
                      : make_event(EventType::unreachable, static_cast<int>(rep.status));
    set_private_data(event.param.ud, rep.private_data);
    return event;
}

Event make_join_event(const Route& group, uint32_t qkey) {
    return make_address_event(EventType::multicast_join, group, wire::Qpn::multicast, qkey);
}

std::string describe(Reason reason) {
    return fmt::format("{} (reason {})", meaning(reason), static_cast<int>(reason));
}

std::string describe(SidrStatus status) {
    const Reason alike = status == SidrStatus::unsupported ? Reason::invalid_service_id
                         : status == SidrStatus::rejected  ? Reason::consumer
                                                           : Reason{};
    return fmt::format("{} (status {})", meaning(alike), static_cast<int>(status));
}

}  // namespace uroce::cm
