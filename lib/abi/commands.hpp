// What a program or the command line asks of the daemon. abi::call sends one and returns its Reply.
//
// A connection belongs to one process and opens at most one context. Handles are private to that
// context, and 0 means none. A cookie is the program's own value, which events and completions
// bring back.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <string_view>

#include "abi/limits.hpp"
#include "abi/rings.hpp"
#include "base/interval_set.hpp"

namespace uroce::abi {

enum class Op : uint32_t {
    list_devices,
    hold,
    retire,
    flush_capture,
    status,
    change_address,
    set_link,
    change_faults,
    capture,
    follow,
    end_follow,
    report,
    consult,
    begin_change,
    yield_userfaults,
    scatter,
    locate,
    open_device,
    join_context,
    close_context,
    map_chunk,
    query_device,
    query_port,
    query_gids,
    destroy,
    alloc_pd,
    register_region,
    reregister_region,
    alias_region,
    alloc_window,
    alloc_device_memory,
    open_xrcd,
    create_channel,
    create_cq,
    resize_cq,
    create_srq,
    modify_srq,
    create_qp,
    open_qp,
    modify_qp,
    query_qp,
    create_ah,
    change_membership,
    open_reply_page,
    first_cm = 0x100,
};

using Handle = uint32_t;
using Name = char[IBV_SYSFS_NAME_MAX];
struct Empty {};

struct ListDevices {
    static constexpr Op kOp = Op::list_devices;
    uint8_t refresh_counters;  // those under sysfs_root
    struct Device {
        Name name;
        __be64 guid;
    };
    struct Reply {
        uint32_t count;
        Device devices[kMaxDevices];
        char sysfs_root[IBV_SYSFS_PATH_MAX];  // a folder that stands in for /sys
    };
};

// Keeps an on-demand daemon alive until this process has ended and this connection has closed.
struct Hold {
    static constexpr Op kOp = Op::hold;
    uint8_t forbids_retiring;
    struct Reply {
        // Unless 0, the daemon also stays while a process has this as its soft RLIMIT_LOCKS.
        uint64_t mark;
        char guest_socket[IBV_SYSFS_PATH_MAX];  // for kGuestVariable; empty if there is none
    };
};

// Ends an on-demand daemon that nothing depends on yet, and returns its listening socket for a
// successor. Fails with EBUSY otherwise.
struct Retire {
    static constexpr Op kOp = Op::retire;
    using Reply = Empty;
};

// Writes out what the daemon's --pcap has recorded, and tells whether all of it could be written.
struct FlushCapture {
    static constexpr Op kOp = Op::flush_capture;
    struct Reply {
        int32_t error;
    };
};

// Returns a descriptor that reads as JSON.
struct Status {
    static constexpr Op kOp = Op::status;
    using Reply = Empty;
};

struct ChangeAddress {
    static constexpr Op kOp = Op::change_address;
    using Reply = Empty;
    Name device;  // empty for the first
    uint8_t add;
    uint8_t prefix_length;  // counted in the address's own family
    uint16_t vlan;          // 0xffff for untagged
    uint8_t ip[16];         // as a GID
    uint8_t gateway[16];    // zero for none
    uint8_t mac[6];         // zero for the device's
};

struct SetLink {
    static constexpr Op kOp = Op::set_link;
    using Reply = Empty;
    Name device;  // empty for the first
    uint8_t up;
};

// Status lists the rules, with their hits.
struct ChangeFaults {
    static constexpr Op kOp = Op::change_faults;
    using Reply = Empty;
    enum class Action : uint8_t { add, clear, seed };
    Action action;
    uint64_t seed;
    char rule[512];
};

// Returns a descriptor that reads as pcapng, until this connection closes. What was captured by
// then still follows, up to the end of the stream.
struct Capture {
    static constexpr Op kOp = Op::capture;
    using Reply = Empty;
    Name device;  // empty for all
};

// Whose doing a failure is. `uroce run --strict` counts the program's.
enum class Blame : uint8_t { program, elsewhere };

// Returns a socket on which each message is one Blame, then one explanation as text. They concern
// the processes that have `run` in kRunVariable, and the frames that a device drops.
struct Follow {
    static constexpr Op kOp = Op::follow;
    using Reply = Empty;
    uint64_t run;
};

// Reports what the run's ended processes left behind. That socket then reaches its end.
struct EndFollow {
    static constexpr Op kOp = Op::end_follow;
    struct Reply {
        uint64_t misuses;  // also those that the rate limit kept off the socket
    };
};

// Explains a failure that the program's own side found.
struct Report {
    static constexpr Op kOp = Op::report;
    using Reply = Empty;
    uint8_t misuse;
    char text[255];
};

// What a `fail` rule can name.
inline constexpr std::string_view kFallibleVerbs[] = {
    "post_send",  "post_recv",   "post_srq_recv", "open_device", "query_device",
    "query_port", "alloc_pd",    "reg_mr",        "rereg_mr",    "alloc_mw",
    "alloc_dm",   "open_xrcd",   "create_cq",     "resize_cq",   "create_comp_channel",
    "create_srq", "modify_srq",  "create_qp",     "open_qp",     "modify_qp",
    "query_qp",   "create_ah",   "attach_mcast",  "dealloc_pd",  "dereg_mr",
    "destroy_cq", "destroy_srq", "destroy_qp",    "destroy_ah",
};

// The first of those, which need no command otherwise.
enum class Post : uint8_t { send, receive, srq_receive };
inline constexpr size_t kPostCount = 3;

// Fails if a rule says that this post is to. See Doorbell::posts_may_fail.
struct Consult {
    static constexpr Op kOp = Op::consult;
    using Reply = Empty;
    Post post;
};

// The process is about to unmap, move or protect these pages. Copies to and from them wait until
// it has filled in the outcome. This is how the daemon learns what userfaultfd does not tell it.
struct BeginChange {
    static constexpr Op kOp = Op::begin_change;
    Interval pages;
    uint8_t discards;  // as MADV_DONTNEED does, which loses no page of a file
    struct Reply {
        uint32_t outcome;  // in MemoryStatus::changes
    };
};

// The program wants a userfaultfd of its own on these pages, and a mapping takes only one.
struct YieldUserfaults {
    static constexpr Op kOp = Op::yield_userfaults;
    using Reply = Empty;
    Interval pages;
};

// Lands the payload of a completion that is being polled, in a region that is not intact.
struct Scatter {
    static constexpr Op kOp = Op::scatter;
    struct Reply {
        // The region's number has come to mean other memory, so the shim must land it.
        bool is_elsewhere;
    };
    ScatterTarget target;
    uint32_t length;
    uint8_t payload[sizeof(Cqe::payload)];
};

// Where part of an on-demand region lies in the program's memory.
struct Locate {
    static constexpr Op kOp = Op::locate;
    Handle pd;
    ibv_sge range;
    uint8_t for_writing;
    struct Reply {
        uint64_t address;
    };
};

struct Token {
    uint64_t secret[2];
    auto operator<=>(const Token&) const = default;
};

// How a process introduces its memory. The command takes its /proc/self/mem, and then two
// userfaultfds, as far as it can open them.
struct Process {
    Token token;             // its own choice, the same in all its contexts
    uint64_t probe_address;  // any readable byte, to see whether process_vm_readv works
    // The context is to last until CloseContext, an exec or the process's end. So it does on
    // Linux, where a mapping keeps it when the program closes all descriptors.
    uint8_t outlives_connection;
};

// The descriptors that OpenDevice and JoinContext return. One eventfd per worker follows. All
// eventfds have one inode, so each of these has a mark by which to know it, which F_GETSIG reads.
enum ContextDescriptor : uint8_t { kAsyncEvents, kLifeSign, kMemoryStatus, kFirstWakeEvent };

struct OpenDevice {
    static constexpr Op kOp = Op::open_device;
    Name device;
    Process process;
    uint64_t run;  // see Follow
    struct Reply {
        Token token;
        uint32_t workers;
        uint8_t workers_never_yield;  // so they have cores of their own
        Location doorbells;
    };
};

// Lets a forked child use the context that it inherited, over a connection of its own, or a
// process carry on that has closed its connection. Regions belong to the memory of the process
// that registers them. A context ends with its last connection.
struct JoinContext {
    static constexpr Op kOp = Op::join_context;
    using Reply = Empty;
    Token token;
    Process process;
};

// Leaves the context. After the reply, the NIC no longer touches this process's memory.
struct CloseContext {
    static constexpr Op kOp = Op::close_context;
    using Reply = Empty;
    uint8_t has_forked;  // so a child may hold this connection, and join later
};

// Returns the file of a ReplyPage for this connection.
struct OpenReplyPage {
    static constexpr Op kOp = Op::open_reply_page;
    using Reply = Empty;
};

// Returns the file of one chunk of the arena. Chunks last as long as the context.
struct MapChunk {
    static constexpr Op kOp = Op::map_chunk;
    uint32_t chunk;
    struct Reply {
        uint64_t size;
    };
};

struct QueryDevice {
    static constexpr Op kOp = Op::query_device;
    using Reply = ibv_device_attr_ex;
};

struct QueryPort {
    static constexpr Op kOp = Op::query_port;
    using Reply = ibv_port_attr;
};

struct QueryGids {
    static constexpr Op kOp = Op::query_gids;
    struct Entry {
        ibv_gid_entry entry;  // its GID is zero if the entry is empty
        uint16_t vlan;        // 0xffff for untagged
        uint8_t mac[6];
    };
    struct Reply {
        Entry entries[kMaxGids];
    };
};

// Ends any object, or fails with EBUSY while another uses it. Its unread events are withdrawn.
struct Destroy {
    static constexpr Op kOp = Op::destroy;
    Handle handle;
    struct Reply {
        // How many events the program has read, and so must acknowledge.
        uint32_t async_events;
        uint32_t completion_events;
        CompletionCounts completions;  // of a QP
    };
};

struct Created {
    Handle handle;
};

struct AllocPd {
    static constexpr Op kOp = Op::alloc_pd;
    using Reply = Created;
};

// The key serves as both lkey and rkey. Its top 24 bits name the region or window.
struct Keyed {
    Handle handle;
    uint32_t key;
};

// The program's side checks that the range is mapped with the rights that `access` needs.
// Takes the shared file that holds all of the range, opened with O_PATH, if there is one.
struct RegisterRegion {
    static constexpr Op kOp = Op::register_region;
    using Reply = Keyed;
    Handle pd;
    Handle device_memory;  // if set, `address` is an offset into it
    uint32_t access;
    uint64_t address;
    uint64_t length;
    uint64_t iova;
    // The process's mappings that hold the range, whole. Empty unless the daemon may watch them.
    Interval mappings;
    uint8_t is_anonymous;  // and private, so that no truncation can make the shim's copies fault
    uint8_t is_read_only_file;
    // Where a range within one shared mapping is mapped a second time, for the NIC alone; or 0.
    uint64_t alias;
    uint64_t file_offset;
};

// Replaces all of a region's attributes, and keeps its key.
struct ReregisterRegion {
    static constexpr Op kOp = Op::reregister_region;
    Handle region;
    RegisterRegion attributes;
    uint8_t same_pages;  // so only the PD and the remote rights change
    using Reply = Empty;
};

// For a region of several mappings: the NIC is to reach these shared pages of it at `alias`.
struct AliasRegion {
    static constexpr Op kOp = Op::alias_region;
    using Reply = Empty;
    Handle region;
    Interval pages;
    uint64_t alias;
};

struct AllocWindow {
    static constexpr Op kOp = Op::alloc_window;
    using Reply = Keyed;
    Handle pd;
    uint32_t type;  // ibv_mw_type
};

struct AllocDeviceMemory {
    static constexpr Op kOp = Op::alloc_device_memory;
    uint64_t length;
    struct Reply {
        Handle handle;
        Location location;
    };
};

// Takes the file that names the domain, if there is one.
struct OpenXrcd {
    static constexpr Op kOp = Op::open_xrcd;
    using Reply = Created;
    int32_t open_flags;
};

// Returns a descriptor from which each read gives one Event.
struct CreateChannel {
    static constexpr Op kOp = Op::create_channel;
    using Reply = Created;
};

struct CreateCq {
    static constexpr Op kOp = Op::create_cq;
    uint32_t entries;
    Handle channel;
    uint64_t cookie;
    struct Reply {
        Handle handle;
        uint32_t entries;  // that may wait in each ring, which can have more slots
        CqLayout layout;
    };
};

// Moves the unpolled entries to new rings, under the same indices. Nothing may poll meanwhile.
struct ResizeCq {
    static constexpr Op kOp = Op::resize_cq;
    using Reply = CreateCq::Reply;
    Handle cq;
    uint32_t entries;
};

struct CreateSrq {
    static constexpr Op kOp = Op::create_srq;
    Handle pd;
    Handle xrcd;  // with `cq`, for an XRC SRQ
    Handle cq;
    ibv_srq_attr attributes;
    uint64_t cookie;
    struct Reply {
        Handle handle;
        uint32_t number;
        ibv_srq_attr attributes;
        RingLayout ring;
    };
};

// With an empty mask, a query. A resize moves entries as ResizeCq does; nothing may post meanwhile.
struct ModifySrq {
    static constexpr Op kOp = Op::modify_srq;
    using Reply = CreateSrq::Reply;
    Handle srq;
    uint32_t mask;
    ibv_srq_attr attributes;
};

struct CreateQp {
    static constexpr Op kOp = Op::create_qp;
    uint32_t type;  // ibv_qp_type
    Handle pd;
    Handle xrcd;
    Handle send_cq;
    Handle receive_cq;
    Handle srq;
    ibv_qp_cap capacities;
    uint8_t signal_all;
    uint64_t cookie;
    uint64_t send_ops;  // ibv_qp_create_send_ops_flags
    struct Reply {
        Handle handle;
        uint32_t qpn;
        uint32_t worker;
        ibv_qp_cap capacities;
        RingLayout send_queue;  // a queue that the QP lacks has no capacity
        RingLayout receive_queue;
    };
};

// Shares an XRC receive QP, which lasts until its last handle is destroyed.
struct OpenQp {
    static constexpr Op kOp = Op::open_qp;
    using Reply = Created;
    Handle xrcd;
    uint32_t qpn;
    uint64_t cookie;
};

// A move to RESET skips what has been posted. The indices run on, so a thread may post meanwhile.
struct ModifyQp {
    static constexpr Op kOp = Op::modify_qp;
    struct Reply {
        // The indices before which the worker has finished with the two queues.
        uint32_t sends_retired;
        uint32_t receives_taken;
        CompletionCounts completions;
    };
    Handle qp;
    uint32_t mask;
    ibv_qp_attr attributes;
};

struct QueryQp {
    static constexpr Op kOp = Op::query_qp;
    using Reply = ibv_qp_attr;
    Handle qp;
};

struct CreateAh {
    static constexpr Op kOp = Op::create_ah;
    using Reply = Keyed;
    Handle pd;
    ibv_ah_attr attributes;
};

struct ChangeMembership {
    static constexpr Op kOp = Op::change_membership;
    using Reply = Empty;
    Handle qp;
    uint8_t attach;
    ibv_gid group;
};

}  // namespace uroce::abi
