// The owner's calls, and the bookkeeping that they share with ib_cm_events.cpp.
#include "cm/ib_cm.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace uroce::cm {
namespace {

// A SIDR_REP is kept for some of the peer's retries. If it is lost it goes again, and the owner
// sees no second request.
constexpr Duration kSidrRepLifetime = 3 * wire::timeout_from_code(kResponseTimeout);

template <class T>
std::optional<T> take_front(std::deque<T>& queue) {
    if (queue.empty()) return std::nullopt;
    std::optional<T> front = queue.front();
    queue.pop_front();
    return front;
}

}  // namespace

CommId IbCm::connect(const Route& route, Req req, Time now) {
    Connection& connection = create(State::req_sent, route);
    connection.guid = req.guid;
    connection.qpn = req.qpn;
    connection.ack_timeout = ack_timeout_of(req);
    connection.response_timeout =
        wire::timeout_from_code(req.remote_cm_timeout) + connection.ack_timeout;
    connection.max_retries = req.max_cm_retries;
    req.local_id = connection.id;
    send_until_answered(connection, State::req_sent, req, now);
    return connection.id;
}

void IbCm::accept(CommId id, Rep rep, Time now) {
    Connection& connection = require(id, {State::req_received}, "accept");
    connection.qpn = rep.either_qpn();
    connection.outlives_owner = rep.xrc_qpn != wire::Qpn{};
    rep.local_id = id;
    rep.remote_id = connection.remote_id;
    send_until_answered(connection, State::rep_sent, rep, now);
}

void IbCm::send_rtu(CommId id) {
    Connection& connection = require(id, {State::rep_received}, "confirm");
    connection.state = State::established;
    send(connection, Rtu{id, connection.remote_id});
}

void IbCm::establish(CommId id, Time now) {
    Connection& connection = require(id, {State::rep_sent, State::established}, "establish");
    if (connection.state == State::established) fail(EISCONN, "the connection is established");
    become_established(connection, now);
}

bool IbCm::is_established(CommId id) {
    const Connection* connection = find(id);
    return connection && connection->state == State::established;
}

void IbCm::reject(CommId id, Rej rej, Time now) {
    Connection& connection = require(
        id, {State::req_sent, State::req_received, State::rep_sent, State::rep_received}, "reject");
    rej.local_id = id;
    rej.remote_id = connection.remote_id;
    rej.subject = connection.state == State::req_received   ? Subject::req
                  : connection.state == State::rep_received ? Subject::rep
                                                            : Subject::other;
    if (rej.reason == Reason::timeout) {
        // We may not know the peer's id yet. As in Linux, the REJ carries our GUID, by which and by
        // our id the peer finds the connection.
        wire::store64(rej.info.data(), connection.guid);
        rej.info_length = sizeof connection.guid;
    }
    send(connection, rej);
    finish_rejected(connection, now);
}

void IbCm::disconnect(CommId id, Time now) {
    Connection* connection = find(id);
    if (!connection) return;
    switch (connection->state) {
    case State::rep_sent: connection->disconnect_wanted = true; break;
    case State::established:
        connection->transaction = uint64_t{Dreq::kAttribute} << 32 | static_cast<uint32_t>(id);
        send_until_answered(*connection, State::dreq_sent,
                            Dreq{id, connection->remote_id, connection->remote_qpn}, now);
        break;
    case State::dreq_received:
        send(*connection, Drep{id, connection->remote_id});
        enter_time_wait(*connection, now + connection->ack_timeout);
        break;
    default: break;
    }
}

CommId IbCm::send_sidr_req(const Route& route, SidrReq req, Time now) {
    Connection& connection = create(State::sidr_sent, route);
    connection.response_timeout = wire::timeout_from_code(kResponseTimeout);
    connection.max_retries = kMaxRetries;
    req.request_id = connection.id;
    send_until_answered(connection, State::sidr_sent, req, now);
    return connection.id;
}

void IbCm::send_sidr_rep(CommId id, SidrRep rep, Time now) {
    Connection& connection = require(id, {State::sidr_received}, "answer");
    rep.request_id = connection.remote_id;
    rep.service_id = connection.service_id;
    send(connection, rep);
    connection.silent = true;
    enter_time_wait(connection, now + kSidrRepLifetime);
}

void IbCm::reject_request(CommId id, Reason reason) {
    Connection& connection = require(id, {State::req_received, State::sidr_received}, "reject");
    if (connection.state == State::req_received) {
        send(connection, Rej{.remote_id = connection.remote_id, .reason = reason});
    } else {
        send(connection,
             SidrRep{.request_id = connection.remote_id,
                     .status = reason == Reason::invalid_service_id ? SidrStatus::unsupported
                                                                    : SidrStatus::rejected,
                     .service_id = connection.service_id});
    }
    erase(connection);
}

void IbCm::drop_request(CommId id) {
    erase(require(id, {State::req_received, State::sidr_received}, "drop"));
}

void IbCm::destroy(CommId id, Time now) {
    Connection* connection = find(id);
    if (!connection) return;
    connection->silent = true;
    switch (connection->state) {
    case State::req_sent: reject(id, {.reason = Reason::timeout}, now); break;
    case State::req_received:
    case State::rep_sent:
    case State::rep_received: reject(id, {.reason = Reason::consumer}, now); break;
    case State::established:
        if (connection->outlives_owner) return erase(*connection);
        [[fallthrough]];
    case State::dreq_received: disconnect(id, now); break;
    case State::sidr_sent: erase(*connection); break;
    case State::sidr_received: send_sidr_rep(id, {.status = SidrStatus::rejected}, now); break;
    case State::dreq_sent:
    case State::time_wait: break;
    }
}

std::optional<Outgoing> IbCm::take_message() { return take_front(outgoing_); }
std::optional<Notice> IbCm::take_notice() { return take_front(notices_); }

IbCm::PeerKey IbCm::peer_key(PeerNumber what, uint32_t number, const Route& route, uint64_t guid) {
    return {what, number, route.source.device, guid,
            what == PeerNumber::sidr_request ? route.destination : wire::Gid{}};
}

// Capped, since a peer could otherwise keep a dead connection in time wait for hours.
Duration IbCm::ack_timeout_of(const Req& req) {
    return wire::timeout_from_code(std::min(req.primary.ack_timeout, kResponseTimeout));
}

IbCm::Connection& IbCm::create(State state, const Route& route) {
    CommId id{};
    while (id == CommId{} || connections_.contains(id)) id = CommId{++last_id_};
    return connections_[id] = {.id = id, .state = state, .route = route, .transaction = last_id_};
}

IbCm::Connection* IbCm::find(CommId id) {
    const auto found = connections_.find(id);
    return found == connections_.end() ? nullptr : &found->second;
}

IbCm::Connection* IbCm::find(const PeerKey& key) {
    const auto found = peers_.find(key);
    return found == peers_.end() ? nullptr : find(found->second);
}

IbCm::Connection& IbCm::require(CommId id, std::initializer_list<State> states,
                                const char* action) {
    Connection* connection = find(id);
    if (!connection || !std::ranges::contains(states, connection->state))
        fail(EINVAL, "cannot {} the connection in its present state", action);
    return *connection;
}

void IbCm::become_established(Connection& connection, Time now) {
    connection.state = State::established;
    set_deadline(connection, kNever);
    notify(connection, Notice::Kind::established);
    if (connection.disconnect_wanted) disconnect(connection.id, now);
}

// The record stays only to recognise duplicates. As in Linux, the peer may use its QP number again
// at once, which one that has restarted will do.
void IbCm::enter_time_wait(Connection& connection, Time until) {
    release(connection.qp_entry);
    connection.state = State::time_wait;
    ++in_time_wait_;
    set_deadline(connection, until);
}

void IbCm::finish_rejected(Connection& connection, Time now) {
    connection.silent = true;
    enter_time_wait(connection, now + connection.ack_timeout);
}

void IbCm::release(std::optional<Peers::iterator>& entry) {
    if (entry) peers_.erase(*entry);
    entry.reset();
}

void IbCm::erase(Connection& connection) {
    if (connection.state == State::time_wait) --in_time_wait_;
    set_deadline(connection, kNever);
    release(connection.id_entry);
    release(connection.qp_entry);
    connections_.erase(CommId{connection.id});
}

void IbCm::emit(const Route& route, const Message& message) {
    ++counters_.sent;
    outgoing_.push_back({route, encode(message)});
}

void IbCm::send(Connection& connection, const Body& body) {
    connection.last = {connection.transaction, body};
    emit(connection.route, connection.last);
}

void IbCm::send_until_answered(Connection& connection, State state, const Body& body, Time now) {
    connection.state = state;
    connection.retries_left = connection.max_retries;
    send(connection, body);
    set_deadline(connection, now + connection.response_timeout);
}

void IbCm::set_deadline(Connection& connection, Time deadline) {
    if (connection.deadline != kNever) deadlines_.erase({connection.deadline, connection.id});
    connection.deadline = deadline;
    if (deadline != kNever) deadlines_.emplace(deadline, connection.id);
}

void IbCm::notify(const Connection& connection, Notice::Kind kind, std::optional<Body> cause) {
    if (!connection.silent) notices_.push_back({kind, connection.id, cause, connection.route});
}

}  // namespace uroce::cm
