// The InfiniBand connection protocol as a pure state machine. Requests, messages and the time go
// in; messages and notices come out, and wait until the caller takes them.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <tuple>
#include <unordered_map>

#include "base/time.hpp"
#include "cm/mad.hpp"
#include "cm/route.hpp"

namespace uroce::cm {

// Timeout codes, as Linux's RDMA-CM chooses them.
inline constexpr uint8_t kResponseTimeout = 20;
inline constexpr uint8_t kServiceTimeout = 24;
inline constexpr uint8_t kPacketLifeTime = 16;
inline constexpr uint8_t kMaxRetries = 15;

struct Outgoing {
    Route route;
    Mad mad;
};

struct Notice {
    enum class Kind : uint8_t {
        requested,     // by a Req or a SidrReq: accept, answer, reject, refuse or forget it
        replied,       // by a Rep, to confirm or reject; or by a SidrRep, which ends the exchange
        established,   // the passive side's news
        rejected,      // by a Rej
        unreachable,   // the retries are spent
        disconnected,  // by a Dreq, which disconnect() answers; by a Drep; or by a timeout
        time_wait_over,
    };
    Kind kind;
    CommId id;
    std::optional<Body> cause;
    Route route;
};

struct Counters {
    uint64_t sent = 0;
    uint64_t received = 0;
    uint64_t retries = 0;
    uint64_t duplicates = 0;
    uint64_t malformed = 0;
    uint64_t unmatched = 0;
};

// Serves any number of devices. A request that its connection's state forbids throws EINVAL. The
// ids in the bodies that the caller passes are filled in here.
class IbCm {
public:
    // Ids count up from the seed, which should differ from run to run.
    explicit IbCm(uint32_t seed) : last_id_(seed) {}

    CommId connect(const Route& route, Req req, Time now);
    void accept(CommId id, Rep rep, Time now);
    void confirm(CommId id);
    // Data has arrived ahead of the RTU.
    void establish(CommId id, Time now);
    bool is_established(CommId id);
    void reject(CommId id, Rej rej, Time now);
    // Starts a disconnect, or answers the peer's. Does nothing if neither applies.
    void disconnect(CommId id, Time now);

    CommId look_up(const Route& route, SidrReq req, Time now);
    void answer(CommId id, SidrRep rep, Time now);

    // Turns down a new request and keeps nothing of it.
    void refuse(CommId id, Reason reason);
    // Drops a new request in silence, so that the peer repeats it.
    void forget(CommId id);
    // The owner has gone. The peer is told, in whatever way fits the state; no notice follows.
    void abandon(CommId id, Time now);

    // `arrival` leads back to the sender.
    void receive(const Route& arrival, wire::Bytes mad, Time now);
    void expire(Time now);
    Time next_deadline() const { return deadlines_.empty() ? kNever : deadlines_.begin()->first; }

    std::optional<Outgoing> take_message();
    std::optional<Notice> take_notice();

    size_t connections() const { return connections_.size() - lingering_; }
    size_t in_time_wait() const { return lingering_; }
    const Counters& counters() const { return counters_; }

private:
    enum class State : uint8_t {
        req_sent,
        req_received,
        rep_sent,
        rep_received,
        established,
        dreq_sent,
        dreq_received,
        sidr_sent,
        sidr_received,
        time_wait,
    };

    // Something that a peer has numbered: the device that knows it, the peer's GUID (or its GID,
    // as a SIDR_REQ has no GUID) and the number.
    enum class Numbered : uint8_t { connection, qp, look_up };
    using PeerKey = std::tuple<Numbered, uint32_t, unsigned, uint64_t, wire::Gid>;
    using Peers = std::map<PeerKey, CommId>;

    struct Connection {
        CommId id{};
        CommId remote_id{};
        State state{};
        Route route;
        uint64_t transaction = 0;
        uint64_t guid = 0;
        uint64_t service_id = 0;
        wire::Qpn qpn{};
        wire::Qpn remote_qpn{};
        std::optional<Peers::iterator> id_entry;
        std::optional<Peers::iterator> qp_entry;

        Message last;  // what a timeout or a duplicate sends again
        Duration patience{};
        Duration round_trip{};
        uint8_t max_retries = 0;
        uint8_t retries_left = 0;
        Time deadline = kNever;

        bool silent = false;  // nobody wants notices
        bool disconnect_wanted = false;
        bool outlives_owner = false;  // an XRC receive QP is shared, and others may still use it
    };

    // What a handler knows besides the body.
    struct Arrival {
        const Route& route;
        uint64_t transaction;
        Time now;
    };

    void handle(const Req& req, const Arrival& arrival);
    void handle(const Mra& mra, const Arrival& arrival);
    void handle(const Rej& rej, const Arrival& arrival);
    void handle(const Rep& rep, const Arrival& arrival);
    void handle(const Rtu& rtu, const Arrival& arrival);
    void handle(const Dreq& dreq, const Arrival& arrival);
    void handle(const Drep& drep, const Arrival& arrival);
    void handle(const SidrReq& req, const Arrival& arrival);
    void handle(const SidrRep& rep, const Arrival& arrival);
    void handle_duplicate(Connection& connection, Subject subject);
    void handle_timeout(Connection& connection, Time now);
    bool end_if_stale(const PeerKey& qp, Time now);

    static PeerKey peer_key(Numbered what, uint32_t number, const Route& route, uint64_t guid);
    static Duration round_trip_of(const Req& req);
    Connection& create(State state, const Route& route);
    Connection* find(CommId id);
    Connection* find(const PeerKey& key);
    Connection* match(CommId id, CommId remote_id, const Arrival& arrival);
    Connection& require(CommId id, std::initializer_list<State> states, const char* action);
    void become_established(Connection& connection, Time now);
    void enter_time_wait(Connection& connection, Time until);
    void finish_rejected(Connection& connection, Time now);
    void release(std::optional<Peers::iterator>& entry);
    void erase(Connection& connection);

    void emit(const Route& route, const Message& message);
    void send(Connection& connection, const Body& body);
    void send_until_answered(Connection& connection, State state, const Body& body, Time now);
    void set_deadline(Connection& connection, Time deadline);
    void notify(const Connection& connection, Notice::Kind kind, std::optional<Body> cause = {});

    uint32_t last_id_;
    std::unordered_map<CommId, Connection> connections_;
    Peers peers_;
    std::set<std::pair<Time, CommId>> deadlines_;
    size_t lingering_ = 0;
    std::deque<Outgoing> outgoing_;
    std::deque<Notice> notices_;
    Counters counters_;
};

}  // namespace uroce::cm
