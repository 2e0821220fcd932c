// RDMA-CM, which Linux has in rdma_cm and rdma_ucm: event channels, ids and their commands, above
// the InfiniBand connection protocol. Commands, MADs and the time go in. A command returns its
// reply; MADs to send and new events go to the Host.
#pragma once

#include <map>
#include <random>
#include <unordered_map>
#include <vector>

#include "abi/cm_commands.hpp"
#include "cm/events.hpp"
#include "cm/ib_cm.hpp"
#include "cm/id.hpp"
#include "cm/ports.hpp"
#include "cm/quota.hpp"

namespace uroce::cm {

struct Census {
    struct Listener {
        Endpoint address;
        uint16_t port_space;
        Caller owner;
    };
    size_t channels;
    size_t ids;
    size_t memberships;
    size_t connections;
    size_t time_wait;
    Counters counters;
    std::vector<Listener> listeners;
};

class Manager {
public:
    // Where a command comes from.
    struct Call {
        Caller caller;
        ChannelId channel;
        std::optional<ChannelId> old_channel;  // for MIGRATE_ID
        Time now;
    };

    // The seed picks ports, PSNs and communication ids. The host's stacks must not run once the
    // manager is gone, since they may hold its callbacks.
    Manager(Host& host, uint32_t seed);

    void open_channel(ChannelId channel, pid_t opener, DeviceChoice choice);
    // Destroys its ids, and so tells their peers.
    void close_channel(ChannelId channel, Time now);
    bool has_events(ChannelId channel) const { return !channels_.at(channel).events.empty(); }

    // The call's channels are open. A failure is explained, and thrown with Linux's errno.
    abi::CmCommand::Reply execute(const Call& call, uint32_t code,
                                  const abi::CmArguments& arguments);

    // Whether this MAD is a REQ or a SIDR_REQ for a port that has no listener yet.
    bool comes_before_listen(unsigned device, wire::Bytes mad) const;
    // Takes the payload of a datagram for QP 1.
    void receive(unsigned device, uint8_t gid_index, const wire::Envelope& envelope,
                 wire::Bytes mad, Time now);
    void expire(Time now);
    Time next_deadline() const;

    Census census() const;

private:
    using State = Id::State;

    struct Queued {
        Handle id;     // whose count of events includes it; for a request, the listener
        Handle child;  // a request's new id, or a membership
        Event event;
    };
    struct Channel {
        pid_t opener;
        DeviceChoice choice;
        std::set<Handle> ids;
        std::map<uint64_t, Queued> events;  // in order of arrival
    };
    struct Membership {
        Handle id;
        EventsRead events_read;
    };

    // manager.cpp: ids and their events
    Id* dispatch(const Call& call, uint32_t code, const abi::CmArguments& arguments,
                 abi::CmResponse& response);
    Id& create_id(const Call& call, const rdma_ucm_create_id& command);
    Id& add_id(const Caller& owner);
    Handle next_handle();
    Id& find(const Caller& caller, ChannelId channel, uint32_t handle);
    uint32_t destroy(Id& id, Time now);
    uint32_t migrate(Id& id, ChannelId to);
    void post(Id& id, const Event& event);
    void post_for(Id& id, uint64_t cookie, Event event, Handle child);
    void write_event(Id& id, const abi::CmWriteEvent& command);
    Queued unqueue(Id& id, uint64_t number);
    Id& take_event(const Call& call, Event& event);
    static void require(const Id& id, std::initializer_list<State> states);

    // manager_addresses.cpp
    void set_option(Id& id, const abi::CmSetOption& command);
    void set_path(Id& id, const abi::CmSetOption& command);
    void bind(Id& id, const Endpoint& local, const Endpoint& remote = {});
    void listen(Id& id, uint32_t backlog);
    void resolve_address(Id& id, const rdma_ucm_resolve_ip& command, Time now);
    void await_next_hop(Id& id, const addressing::Path& path, Time now);
    void retry_resolving(Id& id, Time now);
    void finish_resolving(Id& id, int error);
    void resolve_route(Id& id, uint32_t timeout_ms);
    Handle join(Id& id, const rdma_ucm_join_ip_mcast& command);
    uint32_t leave(const Call& call, Handle membership);

    // manager_connections.cpp: what a program asks of a connection
    void connect(Id& id, const rdma_ucm_connect& command, Time now);
    Req make_request(const Id& id, const rdma_ucm_conn_param& parameters);
    void accept(Id& id, const rdma_ucm_accept& command, Time now);
    void send_reply(Id& id, const rdma_ucm_accept& command, Time now);
    void reject(Id& id, const rdma_ucm_reject& command, Time now);
    void disconnect(Id& id, Time now);
    void notify(Id& id, uint32_t event, Time now);

    // manager_notices.cpp: what the protocol reports
    void drain_protocol(Time now);
    void transmit(const Outgoing& message, Time now);
    void handle(Id& id, const Notice& notice);
    void handle_reply(Id& id, const Notice& notice);
    void handle_request(const Notice& notice, const Req& req);
    void handle_request(const Notice& notice, const SidrReq& req);
    Id* offer_to_listener(const Notice& notice, uint64_t service_id, wire::Bytes private_data,
                          ibv_qp_type qp_type, const Event& event);
    void reject_request(const Notice& notice, const Caller& concerned, Reason reason,
                        const std::string& why);
    void end(Id& id, const Event& event, const std::string& why);

    Host& host_;
    std::mt19937 random_;
    IbCm protocol_;
    Ports ports_;
    std::unordered_map<ChannelId, Channel> channels_;
    std::unordered_map<Handle, Id> ids_;
    std::unordered_map<Handle, Membership> memberships_;
    std::unordered_map<CommId, Handle> connected_ids_;
    std::set<std::pair<Time, Handle>> resolving_;  // by the time of the next try
    uint32_t last_handle_ = 0;
    uint64_t last_event_ = 0;
    Quota channel_quota_{abi::kMaxCmChannels, "event channels"};
    Quota id_quota_{abi::kMaxCmIds, "ids"};
    Quota user_event_quota_{abi::kMaxCmUserEvents, "unread user events"};
    Quota membership_quota_{abi::kMaxMulticastGroups, "multicast memberships"};
};

}  // namespace uroce::cm
