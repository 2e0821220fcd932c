// What a program knows as an rdma_cm_id, and the answers to its queries.
#pragma once

#include <algorithm>
#include <optional>
#include <set>

#include "abi/cm_commands.hpp"
#include "cm/endpoint.hpp"
#include "cm/host.hpp"
#include "cm/ib_cm.hpp"
#include "cm/sources.hpp"

namespace uroce::cm {

// Names an id or a multicast membership. Zero is none.
enum class Handle : uint32_t {};

inline constexpr uint32_t kUdpQkey = 0x01234567;
// The timeout code of the devices' local_ca_ack_delay.
inline constexpr uint8_t kAckDelay = 15;
inline constexpr uint8_t kMaxTimeoutCode = 31;

// The timeout code nearest to a round trip plus the responder's delay, rounded as Linux does.
constexpr uint8_t ack_timeout_for(uint8_t packet_life_time, uint8_t ack_delay) {
    const int round_trip = packet_life_time + 1;
    const int longer = std::max<int>(round_trip, ack_delay);
    const bool alike = longer - std::min<int>(round_trip, ack_delay) <= 1;
    return std::min<int>(longer + alike, kMaxTimeoutCode);
}

// The QP attributes that the REQ and the REP have agreed, for this end's QP.
struct Negotiated {
    wire::Qpn remote_qpn{};
    uint32_t receive_psn = 0;
    uint32_t send_psn = 0;
    uint8_t responder_resources = 0;
    uint8_t initiator_depth = 0;
    uint8_t retry_count = 0;
    uint8_t rnr_retry_count = 0;
    uint8_t ack_timeout = 0;
};

// rdma_destroy_id waits until the program has acknowledged as many events as we say that it read.
// It never acknowledges those that another process read from a shared channel, so only the last
// reader's count.
class EventsRead {
public:
    void add(pid_t reader) {
        count_ = by(reader) + 1;
        reader_ = reader;
    }
    uint32_t by(pid_t reader) const { return reader == reader_ ? count_ : 0; }

private:
    pid_t reader_ = 0;
    uint32_t count_ = 0;
};

// An rdma_resolve_addr under way. The id takes its route, and so a device, only if it succeeds.
struct Resolution {
    Route route;
    Time deadline = kNever;
    Time next_try = kNever;
};

struct Id {
    // An id skips some of these, but passes the rest in this order, so they can be compared.
    enum class State : uint8_t {
        idle,
        bound,
        listening,
        resolving,
        address_resolved,
        route_resolved,
        connecting,
        requested,  // the program has yet to accept or reject
        replied,    // the program has yet to confirm or reject
        connected,
        ended,
    };

    Handle handle{};
    uint64_t cookie = 0;               // unknown for a request, until the program accepts it
    std::optional<ChannelId> channel;  // unknown for a request, until the program reads it
    Caller owner;                      // the last process to use it
    pid_t creator = 0;
    DeviceChoice choice;
    uint16_t port_space = 0;
    ibv_qp_type qp_type{};
    State state = State::idle;

    Endpoint local;
    Endpoint remote;
    std::optional<Route> route;  // has only its source until the address is resolved
    wire::Mtu mtu;
    uint8_t packet_life_time = kPacketLifeTime;
    Resolution resolution;
    CommId comm{};
    Negotiated negotiated;

    uint8_t type_of_service = 0;
    bool reuse_address = false;
    std::optional<bool> family_only;
    std::optional<uint8_t> ack_timeout;
    uint32_t backlog = 0;
    uint32_t unread_requests = 0;

    std::set<uint64_t> queued_events;
    EventsRead events_read;
    std::set<Handle> memberships;

    bool is_datagram() const { return qp_type == IBV_QPT_UD; }
    uint64_t service_id(uint16_t port) const { return uint64_t{port_space} << 16 | port; }
};

// For messages: "is listening".
const char* describe(Id::State state);

ib_uverbs_ah_attr address_vector(const Route& route);
rdma_ucm_query_route_resp query_route(const Id& id, Host& host);
// For rdma_init_qp_attr. The mask is 0 if the id does not know that state's attributes yet.
ib_uverbs_qp_attr qp_attributes(const Id& id, uint32_t qp_state);

}  // namespace uroce::cm
