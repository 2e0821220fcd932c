// What each message, and each timeout, does to a connection.
#include "cm/ib_cm.hpp"

namespace uroce::cm {

using Kind = Notice::Kind;

void IbCm::receive(const Route& arrival, wire::Bytes mad, Time now) {
    const std::optional<Message> message = decode(mad);
    ++(message ? counters_.received : counters_.malformed);
    if (!message) return;
    std::visit([&](const auto& body) { handle(body, {arrival, message->transaction, now}); },
               message->body);
}

void IbCm::handle(const Req& req, const Arrival& arrival) {
    const PeerKey id_key = peer_key(PeerNumber::connection, static_cast<uint32_t>(req.local_id),
                                    arrival.route, req.guid);
    if (Connection* known = find(id_key)) return handle_duplicate(*known, Subject::req);

    const PeerKey qp_key = peer_key(PeerNumber::qp, value(req.qpn), arrival.route, req.guid);
    if (end_if_stale(qp_key, arrival.now)) {
        const Rej rej{.remote_id = req.local_id, .reason = Reason::stale_connection};
        return emit(arrival.route, {arrival.transaction, rej});
    }

    Route route = arrival.route;
    route.traffic_class = req.primary.traffic_class;
    route.service_level = req.primary.service_level;
    route.flow_label = req.primary.flow_label;
    Connection& connection = create(State::req_received, route);
    connection.remote_id = req.local_id;
    connection.remote_qpn = req.qpn;
    connection.transaction = arrival.transaction;
    connection.response_timeout = wire::timeout_from_code(req.local_cm_timeout);
    connection.ack_timeout = ack_timeout_of(req);
    connection.max_retries = req.max_cm_retries;
    connection.id_entry = peers_.emplace(id_key, connection.id).first;
    connection.qp_entry = peers_.emplace(qp_key, connection.id).first;
    notify(connection, Kind::requested, req);
}

void IbCm::handle(const Mra& mra, const Arrival& arrival) {
    Connection* connection = match(mra.remote_id, mra.local_id, arrival);
    if (!connection) return;
    if ((connection->state == State::req_sent && mra.subject == Subject::req) ||
        (connection->state == State::rep_sent && mra.subject == Subject::rep)) {
        set_deadline(*connection, arrival.now + wire::timeout_from_code(mra.service_timeout) +
                                      connection->ack_timeout);
    }
}

void IbCm::handle(const Rej& rej, const Arrival& arrival) {
    // A peer that gives up before our REP knows only its own id.
    Connection* connection =
        rej.reason == Reason::timeout && rej.remote_id == CommId{}
            ? find(peer_key(PeerNumber::connection, static_cast<uint32_t>(rej.local_id),
                            arrival.route, wire::load64(rej.info.data())))
            : match(rej.remote_id, rej.local_id, arrival);
    if (!connection) return;
    switch (connection->state) {
    case State::sidr_sent:
    case State::sidr_received:
    case State::dreq_received:
    case State::time_wait: return;
    case State::dreq_sent:
        // The owner is waiting for the end of its disconnect, and this is it.
        notify(*connection, Kind::disconnected, rej);
        return enter_time_wait(*connection, arrival.now + connection->ack_timeout);
    default: notify(*connection, Kind::rejected, rej); finish_rejected(*connection, arrival.now);
    }
}

void IbCm::handle(const Rep& rep, const Arrival& arrival) {
    Connection* connection = match(rep.remote_id, rep.local_id, arrival);
    if (!connection) {
        // No such connection. A REJ spares the peer a minute of retries.
        const Rej rej{rep.remote_id, rep.local_id, Subject::rep, 0, Reason::invalid_comm_id};
        return emit(arrival.route, {arrival.transaction, rej});
    }
    if (connection->state != State::req_sent) return handle_duplicate(*connection, Subject::rep);

    connection->state = State::rep_received;
    connection->remote_id = rep.local_id;
    connection->remote_qpn = rep.either_qpn();
    set_deadline(*connection, kNever);
    const PeerKey qp_key =
        peer_key(PeerNumber::qp, value(rep.either_qpn()), arrival.route, rep.guid);
    if (end_if_stale(qp_key, arrival.now)) {
        const Rej rej{.reason = Reason::stale_connection};
        notify(*connection, Kind::rejected, rej);
        return reject(connection->id, rej, arrival.now);
    }
    connection->qp_entry = peers_.emplace(qp_key, connection->id).first;
    notify(*connection, Kind::replied, rep);
}

void IbCm::handle(const Rtu& rtu, const Arrival& arrival) {
    Connection* connection = match(rtu.remote_id, rtu.local_id, arrival);
    if (!connection) return;
    if (connection->state == State::rep_sent) return become_established(*connection, arrival.now);
    ++counters_.duplicates;
}

void IbCm::handle(const Dreq& dreq, const Arrival& arrival) {
    const Message drep{arrival.transaction, Drep{dreq.remote_id, dreq.local_id}};
    Connection* connection = match(dreq.remote_id, dreq.local_id, arrival);
    if (!connection) return emit(arrival.route, drep);
    if (dreq.remote_qpn != connection->qpn && connection->state != State::time_wait) {
        ++counters_.unmatched;
        return;
    }
    // Only a peer that has our REP can disconnect, so this stands in for a lost RTU.
    if (connection->state == State::rep_sent) become_established(*connection, arrival.now);

    switch (connection->state) {
    case State::established:
        connection->state = State::dreq_received;
        connection->transaction = arrival.transaction;
        return notify(*connection, Kind::disconnected, dreq);
    case State::dreq_sent:
        // Both ends have sent a DREQ at once, and each answers the other's.
        emit(connection->route, drep);
        notify(*connection, Kind::disconnected, dreq);
        return enter_time_wait(*connection, arrival.now + connection->ack_timeout);
    case State::time_wait: emit(connection->route, drep); [[fallthrough]];
    default: ++counters_.duplicates;
    }
}

void IbCm::handle(const Drep& drep, const Arrival& arrival) {
    Connection* connection = match(drep.remote_id, drep.local_id, arrival);
    if (!connection || connection->state != State::dreq_sent) return;
    notify(*connection, Kind::disconnected, drep);
    enter_time_wait(*connection, arrival.now + connection->ack_timeout);
}

void IbCm::handle(const SidrReq& req, const Arrival& arrival) {
    const PeerKey key =
        peer_key(PeerNumber::sidr_request, static_cast<uint32_t>(req.request_id), arrival.route, 0);
    if (Connection* known = find(key)) return handle_duplicate(*known, Subject::other);

    Connection& connection = create(State::sidr_received, arrival.route);
    connection.remote_id = req.request_id;
    connection.transaction = arrival.transaction;
    connection.service_id = req.service_id;
    connection.id_entry = peers_.emplace(key, connection.id).first;
    notify(connection, Kind::requested, req);
}

void IbCm::handle(const SidrRep& rep, const Arrival& arrival) {
    Connection* connection = match(rep.request_id, CommId{}, arrival);
    if (!connection || connection->state != State::sidr_sent) return;
    notify(*connection, Kind::replied, rep);
    erase(*connection);
}

// A repeated REQ, REP or SIDR_REQ. While the owner has yet to decide, an MRA asks the peer for more
// time. Otherwise our answer was lost, and goes again.
void IbCm::handle_duplicate(Connection& connection, Subject subject) {
    ++counters_.duplicates;
    const auto last_was = [&]<class Type>(Type) {
        return std::holds_alternative<Type>(connection.last.body);
    };
    if ((subject == Subject::req && connection.state == State::req_received) ||
        (subject == Subject::rep && connection.state == State::rep_received)) {
        const Mra mra{connection.id, connection.remote_id, subject, kServiceTimeout};
        emit(connection.route, {connection.transaction, mra});
    } else if ((subject == Subject::req && connection.state == State::rep_sent) ||
               (subject == Subject::rep && last_was(Rtu{})) || last_was(Rej{}) ||
               last_was(SidrRep{})) {
        emit(connection.route, connection.last);
    }
}

// A REQ or REP that names a QP which is still connected shows a stale connection. As in Linux, the
// old connection gets a DREQ, and the caller rejects the new one.
bool IbCm::end_if_stale(const PeerKey& qp, Time now) {
    const Connection* old = find(qp);
    if (old && old->state == State::established) disconnect(old->id, now);
    return old != nullptr;
}

// The active side learns the peer's id from the REP. Until then, any matches.
IbCm::Connection* IbCm::match(CommId id, CommId remote_id, const Arrival& arrival) {
    Connection* connection = find(id);
    if (connection && connection->route.source.device == arrival.route.source.device &&
        (connection->remote_id == remote_id || connection->remote_id == CommId{}))
        return connection;
    ++counters_.unmatched;
    return nullptr;
}

void IbCm::expire(Time now) {
    while (next_deadline() <= now) handle_timeout(*find(deadlines_.begin()->second), now);
}

void IbCm::handle_timeout(Connection& connection, Time now) {
    if (connection.state == State::time_wait) {
        notify(connection, Kind::time_wait_exit);
        erase(connection);
    } else if (connection.retries_left > 0) {
        --connection.retries_left;
        ++counters_.retries;
        emit(connection.route, connection.last);
        set_deadline(connection, now + connection.response_timeout);
    } else if (connection.state == State::dreq_sent) {
        notify(connection, Kind::disconnected);
        enter_time_wait(connection, now + connection.ack_timeout);
    } else {
        notify(connection, Kind::unreachable);
        // The peer may hear us although we don't hear it, and would wait for ever.
        if (connection.state == State::sidr_sent) return erase(connection);
        reject(connection.id, {.reason = Reason::timeout}, now);
    }
}

}  // namespace uroce::cm
