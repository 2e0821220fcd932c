// The InfiniBand connection protocol, which Linux has in ib_cm, as a pure state machine. Calls from
// a connection's owner, MADs and the time go in. MADs to send and notices for the owner come out,
// and wait until the caller takes them.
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

// As Linux's RDMA-CM chooses them. A timeout code n stands for 4.096 us times 2 to the n.
inline constexpr uint8_t kResponseTimeout = 20;
inline constexpr uint8_t kServiceTimeout = 24;  // the extra time that an MRA asks for
inline constexpr uint8_t kPacketLifeTime = 16;
inline constexpr uint8_t kMaxRetries = 15;

struct Outgoing {
    Route route;
    Mad mad;
};

struct Notice {
    enum class Kind : uint8_t {
        requested,     // by a Req or a SidrReq: for the owner to accept, reject or drop
        replied,       // by a Rep, which needs an RTU or a REJ; or by a SidrRep
        established,   // on the passive side, by an Rtu or by establish()
        rejected,      // by a Rej
        unreachable,   // no retry was answered
        disconnected,  // by a Dreq, which disconnect() answers; by a Drep; or by a timeout
        time_wait_exit,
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

// Serves any number of devices. A call that the connection's state forbids throws EINVAL. The
// ids in the bodies that the caller passes are filled in here.
class IbCm {
public:
    // Ids count up from the seed, which should differ from run to run.
    explicit IbCm(uint32_t seed) : last_id_(seed) {}

    // These two send a REQ and a REP.
    CommId connect(const Route& route, Req req, Time now);
    void accept(CommId id, Rep rep, Time now);
    void send_rtu(CommId id);
    // Data has arrived ahead of the RTU.
    void establish(CommId id, Time now);
    bool is_established(CommId id);
    void reject(CommId id, Rej rej, Time now);
    // Starts a disconnect, or answers the peer's. Does nothing if neither applies.
    void disconnect(CommId id, Time now);

    // Service ID resolution (SIDR) finds the QP behind a UD port, and sets up no connection.
    CommId send_sidr_req(const Route& route, SidrReq req, Time now);
    void send_sidr_rep(CommId id, SidrRep rep, Time now);

    // Rejects a new REQ or SIDR_REQ, and keeps no record of it.
    void reject_request(CommId id, Reason reason);
    // Sends nothing, so that the peer repeats its request. Linux does so when a backlog is full.
    void drop_request(CommId id);
    // The owner has gone. As in Linux's ib_destroy_cm_id, the peer gets the REJ, DREQ or DREP that
    // fits the state. No notice follows.
    void destroy(CommId id, Time now);

    // `arrival` leads back to the sender.
    void receive(const Route& arrival, wire::Bytes mad, Time now);
    void expire(Time now);
    Time next_deadline() const { return deadlines_.empty() ? kNever : deadlines_.begin()->first; }

    std::optional<Outgoing> take_message();
    std::optional<Notice> take_notice();

    size_t connections() const { return connections_.size() - in_time_wait_; }
    size_t in_time_wait() const { return in_time_wait_; }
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

    // Finds a connection by a number that the peer chose, to recognise duplicate requests and stale
    // connections. The key is the kind of number, the number, our device, and the peer's GUID. A
    // SIDR_REQ has no GUID, so there the peer's GID stands in, as in Linux.
    enum class PeerNumber : uint8_t { connection, qp, sidr_request };
    using PeerKey = std::tuple<PeerNumber, uint32_t, unsigned, uint64_t, wire::Gid>;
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

        Message last;                 // what a timeout or a duplicate sends again
        Duration response_timeout{};  // the CM response timeout, after which `last` goes again
        Duration ack_timeout{};       // the path's; as in Linux, also the length of time wait
        uint8_t max_retries = 0;
        uint8_t retries_left = 0;
        Time deadline = kNever;

        bool silent = false;             // the owner gets no more notices
        bool disconnect_wanted = false;  // asked for before the RTU came
        bool outlives_owner = false;  // as in Linux, for an XRC receive QP, which others may share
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

    static PeerKey peer_key(PeerNumber what, uint32_t number, const Route& route, uint64_t guid);
    static Duration ack_timeout_of(const Req& req);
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
    size_t in_time_wait_ = 0;
    std::deque<Outgoing> outgoing_;
    std::deque<Notice> notices_;
    Counters counters_;
};

}  // namespace uroce::cm
