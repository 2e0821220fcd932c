// The events that programs read, built from the messages that cause them.
#pragma once

#include <string>

#include "abi/cm_commands.hpp"
#include "cm/mad.hpp"
#include "cm/route.hpp"

namespace uroce::cm {

// The values of rdma_cm_event_type, whose header clashes with the kernel's.
enum class EventType : uint32_t {
    address_resolved = 0,
    address_error = 1,
    route_resolved = 2,
    connect_request = 4,
    connect_response = 5,
    unreachable = 7,
    rejected = 8,
    established = 9,
    disconnected = 10,
    multicast_join = 12,
    time_wait_exit = 15,
    user = 18,      // from rdma_write_cm_event
    internal = 19,  // from librdmacm to itself
};

using Event = rdma_ucm_event_resp;

inline bool is_user_event(uint32_t type) {
    return EventType{type} == EventType::user || EventType{type} == EventType::internal;
}

// The status is a negated errno value, or the peer's reason.
Event make_event(EventType type, int status = 0);
Event make_event(const abi::CmWriteEvent& written);
Event make_event(const Req& req);
Event make_event(const Rep& rep);
Event make_event(const Rej& rej);
Event make_event(const SidrReq& req);
Event make_event(const SidrRep& rep, const Route& route);
Event make_join_event(const Route& group, uint32_t qkey);

// In words, for the end that was rejected.
std::string describe(Reason reason);
std::string describe(SidrStatus status);

}  // namespace uroce::cm
