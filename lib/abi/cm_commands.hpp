// The rdma_cm node: the kernel's commands, carried to the daemon.
//
// An event channel is the read end of a pipe, which holds bytes while events wait. Each command
// comes with that descriptor, so a channel and its ids belong to whoever holds it, however they
// came by it, and end when the last holder closes it.
#pragma once

// The kernel's header gives way to this one only if it comes second.
#include <netinet/in.h>
//
#include <rdma/rdma_user_cm.h>
#include <sys/stat.h>

#include "abi/commands.hpp"

namespace uroce::abi {

// No other pipe has this mode, so a channel is known by fstat alone.
inline constexpr mode_t kCmChannelMode = S_IFIFO | S_ISVTX | S_IRUSR;

// Per process.
inline constexpr uint32_t kMaxCmChannels = 1U << 14;
inline constexpr uint32_t kMaxCmIds = 1U << 17;
inline constexpr uint32_t kMaxCmUserEvents = 1U << 16;  // written and not yet read

// Commands that are newer than the kernel headers of some systems.
inline constexpr uint32_t kCmResolveIbService = 23;
inline constexpr uint32_t kCmWriteEvent = 24;

struct CmResolveService {
    uint32_t id;  // the rest is for InfiniBand
};

struct CmWriteEvent {
    uint32_t id;
    uint32_t reserved;
    uint32_t event;
    uint32_t status;
    uint64_t argument;
};

struct CmSetOption : rdma_ucm_set_option {
    uint8_t value[3 * sizeof(ib_path_rec_data)];  // as much as fits of what `optval` points to
};

// Returns the channel.
struct OpenCmChannel {
    static constexpr Op kOp = Op::first_cm;
    using Reply = Empty;
    Name device;  // the only one that the channel may use; empty for all
};

// Pointers in here mean nothing to the daemon.
union CmArguments {
    rdma_ucm_accept accept;  // the largest comes first, so that {} clears all
    rdma_ucm_create_id create_id;
    rdma_ucm_destroy_id destroy;  // of an id or a membership
    rdma_ucm_bind_ip bind;
    rdma_ucm_resolve_ip resolve_address;
    rdma_ucm_resolve_route resolve_route;
    rdma_ucm_query query;
    rdma_ucm_connect connect;
    rdma_ucm_listen listen;
    rdma_ucm_reject reject;
    rdma_ucm_disconnect disconnect;
    rdma_ucm_init_qp_attr init_qp_attr;
    rdma_ucm_get_event get_event;
    CmSetOption set_option;
    rdma_ucm_notify notify;
    rdma_ucm_join_ip_mcast join;
    rdma_ucm_migrate_id migrate;
    CmResolveService resolve_service;
    CmWriteEvent write_event;
};

union CmResponse {
    rdma_ucm_event_resp event;  // the largest
    uint32_t number;            // a new id, or how many events the program has read
    rdma_ucm_query_route_resp route;
    ib_uverbs_qp_attr qp;
};

// The answers to an id's queries. librdmacm asks up to five after one event, and this spares it
// those round trips.
struct CmSnapshot {
    uint32_t id;  // 0 if the command leaves none
    rdma_ucm_query_route_resp route;
    ib_uverbs_qp_attr qp[3];  // for INIT, RTR and RTS; without a mask if the query would fail
};

// Takes the channel; MIGRATE_ID then takes the id's old channel too. GET_EVENT never waits.
struct CmCommand {
    static constexpr Op kOp = Op{static_cast<uint32_t>(Op::first_cm) + 1};
    uint32_t code;  // RDMA_USER_CM_CMD_*
    uint32_t reserved;
    uint64_t run;  // see Follow
    CmArguments arguments;
    struct Reply {
        CmResponse response;
        CmSnapshot snapshot;
    };
};

}  // namespace uroce::abi
