// What the protocol reports: messages to send, new requests, and each connection's changes of
// state.
#include "addressing/ip.hpp"
#include "cm/manager.hpp"
#include "wire/ecn.hpp"

namespace uroce::cm {
namespace {

using Kind = Notice::Kind;

std::optional<ibv_qp_type> responder_type(const Req& req) {
    if (req.transport == Transport::rc) return IBV_QPT_RC;
    if (req.transport == Transport::uc) return IBV_QPT_UC;
    if (req.transport == Transport::extended && req.extended_transport == kExtendedXrc)
        return IBV_QPT_XRC_RECV;
    return std::nullopt;
}

}  // namespace

bool Manager::comes_before_listen(unsigned device, wire::Bytes mad) const {
    const std::optional<Message> message = decode(mad);
    if (!message) return false;
    const auto lacks_listener = [&](const auto* req) {
        return req && !ports_.has_listener(req->service_id, device);
    };
    return lacks_listener(std::get_if<Req>(&message->body)) ||
           lacks_listener(std::get_if<SidrReq>(&message->body));
}

void Manager::receive(unsigned device, uint8_t gid_index, const wire::Envelope& envelope,
                      wire::Bytes mad, Time now) {
    if (envelope.destination.is_multicast() || !addressing::is_unicast(envelope.source)) return;
    const Source source{
        device, gid_index, envelope.destination,
        envelope.network == wire::NetworkType::grh ? wire::RoceType::v1 : wire::RoceType::v2};
    protocol_.receive(
        {.source = source,
         .destination = envelope.source,
         .traffic_class = wire::with_ecn(envelope.traffic_class, wire::Ecn::not_capable),
         .service_level = envelope.ethernet.priority},
        mad, now);
    drain_protocol(now);
}

// Handles the notices and sends the MADs that IbCm has queued. Every call that uses it ends here.
void Manager::drain_protocol(Time now) {
    while (const std::optional<Notice> notice = protocol_.take_notice()) {
        if (notice->kind != Kind::requested)
            handle(ids_.at(connected_ids_.at(notice->id)), *notice);
        else if (const Req* req = std::get_if<Req>(&*notice->cause))
            handle_request(*notice, *req);
        else
            handle_request(*notice, std::get<SidrReq>(*notice->cause));
    }
    while (const std::optional<Outgoing> message = protocol_.take_message())
        transmit(*message, now);
}

// A message that cannot leave is as good as lost, and the protocol recovers from that.
void Manager::transmit(const Outgoing& message, Time now) {
    const unsigned device = message.route.source.device;
    try {
        const addressing::Path path = find_path(host_, message.route, now);
        host_.device(device).stack.when_resolved(
            path, [&host = host_, device, path, mad = message.mad](bool reachable) {
                if (reachable) host.send(device, path, mad);
            });
    } catch (const Error& error) {
        host_.explain({}, abi::Blame::elsewhere,
                      fmt::format("the connection manager cannot send to {}: {}",
                                  message.route.destination.to_string(), error.what()));
    }
}

void Manager::handle(Id& id, const Notice& notice) {
    switch (notice.kind) {
    case Kind::requested: break;
    case Kind::replied: handle_reply(id, notice); break;
    case Kind::established: post(id, make_event(EventType::established)); break;
    case Kind::rejected: {
        const Rej& rej = std::get<Rej>(*notice.cause);
        end(id, make_event(rej), "was rejected: " + describe(rej.reason));
        break;
    }
    case Kind::unreachable:
        end(id, make_event(EventType::unreachable, -ETIMEDOUT),
            fmt::format("timed out: every {} went unanswered",
                        id.state == State::connecting ? "request" : "reply"));
        break;
    case Kind::disconnected:
        id.state = State::ended;
        post(id, make_event(EventType::disconnected, notice.cause ? 0 : -ETIMEDOUT));
        break;
    case Kind::time_wait_exit: post(id, make_event(EventType::time_wait_exit)); break;
    }
}

void Manager::handle_reply(Id& id, const Notice& notice) {
    if (const SidrRep* found = std::get_if<SidrRep>(&*notice.cause)) {
        const Event event = make_event(*found, *id.route);
        if (found->status != SidrStatus::success)
            return end(id, event, "was rejected: " + describe(found->status));
        id.state = State::connected;
        return post(id, event);
    }
    const Rep& rep = std::get<Rep>(*notice.cause);
    id.negotiated.remote_qpn = rep.either_qpn();
    id.negotiated.send_psn = rep.starting_psn;
    id.negotiated.responder_resources = rep.initiator_depth;
    id.negotiated.initiator_depth = rep.responder_resources;
    id.negotiated.rnr_retry_count = rep.rnr_retry_count;
    id.negotiated.ack_timeout = ack_timeout_for(id.packet_life_time, rep.target_ack_delay);
    id.state = State::replied;
    post(id, make_event(rep));
}

void Manager::handle_request(const Notice& notice, const Req& req) {
    const wire::Mtu own_mtu = host_.device(notice.route.source.device).mtu;
    const std::optional<ibv_qp_type> qp_type = responder_type(req);
    if (!qp_type)
        return reject_request(notice, {}, Reason::invalid_transport, "its transport is unknown");
    if (req.primary.remote_gid != notice.route.source.gid ||
        req.primary.local_gid != notice.route.destination)
        return reject_request(notice, {}, Reason::invalid_gid,
                              "its GIDs are not those of its frame");
    if (req.mtu_code == 0 || req.mtu_code > own_mtu.code()) {
        return reject_request(notice, {}, Reason::invalid_mtu,
                              fmt::format("its path MTU is {}, and the device's {}",
                                          wire::Mtu(req.mtu_code).bytes(), own_mtu.bytes()));
    }
    Id* id = offer_to_listener(notice, req.service_id, req.private_data, *qp_type, make_event(req));
    if (!id) return;
    id->mtu = wire::Mtu(req.mtu_code);
    id->packet_life_time = std::max<uint8_t>(req.primary.ack_timeout, 1) - 1;
    id->negotiated = {.remote_qpn = req.qpn,
                      .receive_psn = static_cast<uint32_t>(random_() & wire::kMask24),
                      .send_psn = req.starting_psn,
                      .responder_resources = req.initiator_depth,
                      .initiator_depth = req.responder_resources,
                      .retry_count = req.retry_count,
                      .rnr_retry_count = req.rnr_retry_count,
                      .ack_timeout = static_cast<uint8_t>(id->packet_life_time + 1)};
}

void Manager::handle_request(const Notice& notice, const SidrReq& req) {
    if (Id* id = offer_to_listener(notice, req.service_id, req.private_data, IBV_QPT_UD,
                                   make_event(req)))
        id->mtu = host_.device(notice.route.source.device).mtu;
}

// Returns the request's new id, or null if the request was rejected or dropped.
Id* Manager::offer_to_listener(const Notice& notice, uint64_t service_id, wire::Bytes private_data,
                               ibv_qp_type qp_type, const Event& event) {
    const std::optional<IpHeader> header = IpHeader::read(private_data);
    if (!header) {
        reject_request(notice, {}, Reason::invalid_service_id,
                       "it has no IP addresses in its private data");
        return nullptr;
    }
    const Source& source = notice.route.source;
    const Endpoint local = Endpoint::at(header->destination, service_id & 0xffff);
    const bool from_self = notice.route.destination == source.gid;
    const bool is_ours = local.ip == source.gid || (from_self && local.is_loopback());
    Id* listener =
        is_ours ? ports_.find_listener(service_id, source.device, local.ip, from_self) : nullptr;
    if (!listener) {
        // Linux matches the port first, and then leaves the address to the listener.
        const bool port_is_open = ports_.has_listener(service_id, source.device);
        reject_request(notice, {}, port_is_open ? Reason::consumer : Reason::invalid_service_id,
                       fmt::format("nothing listens on {} in port space {:#x}", local.to_string(),
                                   service_id >> 16));
        return nullptr;
    }
    if (listener->qp_type != qp_type && listener->qp_type != ibv_qp_type{}) {
        reject_request(
            notice, listener->owner, Reason::consumer,
            fmt::format("the listener on {} is for another type of QP", local.to_string()));
        return nullptr;
    }
    if (listener->unread_requests >= listener->backlog) {
        if (qp_type == IBV_QPT_UD) {
            reject_request(notice, listener->owner, Reason::consumer,
                           fmt::format("the backlog of {} on {} is full", listener->backlog,
                                       local.to_string()));
            return nullptr;
        }
        protocol_.drop_request(notice.id);
        host_.explain(
            listener->owner, abi::Blame::elsewhere,
            fmt::format("a request from {} must come again: the backlog of {} on {} is full",
                        header->source.to_string(), listener->backlog, local.to_string()));
        return nullptr;
    }
    if (!id_quota_.has_room(listener->owner.pid)) {
        reject_request(notice, listener->owner, Reason::no_resources,
                       "the listener has too many ids");
        return nullptr;
    }

    Id& id = add_id(listener->owner);
    id.choice = listener->choice;
    id.port_space = listener->port_space;
    id.qp_type = qp_type;
    id.state = State::requested;
    id.local = local;
    id.remote = Endpoint::at(header->source, header->source_port);
    id.route = notice.route;
    id.comm = notice.id;
    connected_ids_[id.comm] = id.handle;
    ++listener->unread_requests;
    post_for(*listener, listener->cookie, event, id.handle);
    return &id;
}

void Manager::reject_request(const Notice& notice, const Caller& concerned, Reason reason,
                             const std::string& why) {
    protocol_.reject_request(notice.id, reason);
    host_.explain(concerned, abi::Blame::elsewhere,
                  fmt::format("rejected a connection request from {}: {}",
                              notice.route.destination.to_string(), why));
}

void Manager::end(Id& id, const Event& event, const std::string& why) {
    id.state = State::ended;
    post(id, event);
    host_.explain(id.owner, abi::Blame::elsewhere,
                  fmt::format("the connection between {} and {} {}", id.local.to_string(),
                              id.remote.to_string(), why));
}

}  // namespace uroce::cm
