// Channels, the life of an id, and its events.
#include "cm/manager.hpp"

#include <algorithm>

namespace uroce::cm {
namespace {

// The call that the user wrote.
const char* function_name(uint32_t code) {
    switch (code) {
    case RDMA_USER_CM_CMD_CREATE_ID: return "rdma_create_id";
    case RDMA_USER_CM_CMD_DESTROY_ID: return "rdma_destroy_id";
    case RDMA_USER_CM_CMD_BIND_IP: return "rdma_bind_addr";
    case RDMA_USER_CM_CMD_RESOLVE_IP: return "rdma_resolve_addr";
    case RDMA_USER_CM_CMD_RESOLVE_ROUTE: return "rdma_resolve_route";
    case RDMA_USER_CM_CMD_QUERY_ROUTE: return "query the route";
    case RDMA_USER_CM_CMD_CONNECT: return "rdma_connect";
    case RDMA_USER_CM_CMD_LISTEN: return "rdma_listen";
    case RDMA_USER_CM_CMD_ACCEPT: return "rdma_accept";
    case RDMA_USER_CM_CMD_REJECT: return "rdma_reject";
    case RDMA_USER_CM_CMD_DISCONNECT: return "rdma_disconnect";
    case RDMA_USER_CM_CMD_INIT_QP_ATTR: return "rdma_init_qp_attr";
    case RDMA_USER_CM_CMD_SET_OPTION: return "rdma_set_option";
    case RDMA_USER_CM_CMD_NOTIFY: return "rdma_notify";
    case RDMA_USER_CM_CMD_JOIN_IP_MCAST: return "rdma_join_multicast";
    case RDMA_USER_CM_CMD_LEAVE_MCAST: return "rdma_leave_multicast";
    case RDMA_USER_CM_CMD_MIGRATE_ID: return "rdma_migrate_id";
    case abi::kCmResolveIbService: return "rdma_resolve_addrinfo";
    case abi::kCmWriteEvent: return "rdma_write_cm_event";
    default: return "rdma_cm";
    }
}

// A correct program can get these errors too, because of the network or a peer.
abi::Blame blame_for(const Error& failure) {
    const int error = failure.code();
    const bool outside = dynamic_cast<const Blameless*>(&failure) || error == EADDRINUSE ||
                         error == EADDRNOTAVAIL || error == ENODEV || error == ENETUNREACH ||
                         error == EISCONN || error == ENOBUFS || error == EOPNOTSUPP;
    return outside ? abi::Blame::elsewhere : abi::Blame::program;
}

ibv_qp_type qp_type_for(const rdma_ucm_create_id& command) {
    switch (command.ps) {
    case RDMA_PS_TCP: return IBV_QPT_RC;
    case RDMA_PS_UDP:
    case RDMA_PS_IPOIB: return IBV_QPT_UD;
    case RDMA_PS_IB: break;
    default: fail(EINVAL, "there is no port space {:#x}", command.ps);
    }
    // A listener of type 0 takes requests of every type.
    return static_cast<ibv_qp_type>(command.qp_type);
}

abi::CmSnapshot snapshot(const Id& id, Host& host) {
    return {static_cast<uint32_t>(id.handle),
            query_route(id, host),
            {qp_attributes(id, IBV_QPS_INIT), qp_attributes(id, IBV_QPS_RTR),
             qp_attributes(id, IBV_QPS_RTS)}};
}

// For a call that needs a connection. The peer may end that at any moment, and the program learns
// of it only from a later event.
void require_not_ended(const Id& id) {
    if (id.state == Id::State::ended)
        throw Blameless(EINVAL, fmt::format("the id {}", describe(id.state)));
}

ib_uverbs_qp_attr known_qp_attributes(const Id& id, uint32_t qp_state) {
    const ib_uverbs_qp_attr qp = qp_attributes(id, qp_state);
    if (qp.qp_attr_mask != 0) return qp;
    if (!id.route) fail(EINVAL, "the id has no device yet");
    require_not_ended(id);
    fail(EINVAL, "an id that {} has no attributes for QP state {}", describe(id.state), qp_state);
}

}  // namespace

Manager::Manager(Host& host, uint32_t seed)
    : host_(host), random_(seed), protocol_(random_()), ports_(random_()) {}

void Manager::open_channel(ChannelId channel, pid_t opener, DeviceChoice choice) {
    channel_quota_.take(opener);
    channels_[channel] = {opener, choice};
}

void Manager::close_channel(ChannelId channel, Time now) {
    const Channel& closed = channels_.at(channel);
    while (!closed.ids.empty()) destroy(ids_.at(*closed.ids.begin()), now);
    channel_quota_.give_back(closed.opener);
    channels_.erase(channel);
    drain_protocol(now);
}

abi::CmCommand::Reply Manager::execute(const Call& call, uint32_t code,
                                       const abi::CmArguments& arguments) {
    abi::CmCommand::Reply reply{};
    try {
        if (const Id* id = dispatch(call, code, arguments, reply.response))
            reply.snapshot = snapshot(*id, host_);
    } catch (const Error& error) {
        if (error.code() != EAGAIN) {
            host_.explain(call.caller, blame_for(error),
                          fmt::format("{}: {}", function_name(code), error.what()));
        }
        drain_protocol(call.now);
        throw;
    }
    drain_protocol(call.now);
    return reply;
}

// Returns the id that the command concerned, if it lives on.
Id* Manager::dispatch(const Call& call, uint32_t code, const abi::CmArguments& in,
                      abi::CmResponse& out) {
    Id* id = nullptr;
    const auto target = [&](const auto& command) -> Id& {
        return *(id = &find(call.caller, call.channel, command.id));
    };
    switch (code) {
    case RDMA_USER_CM_CMD_CREATE_ID:
        out.number = static_cast<uint32_t>(create_id(call, in.create_id).handle);
        break;
    case RDMA_USER_CM_CMD_DESTROY_ID:
        out.number = destroy(target(in.destroy), call.now);
        return nullptr;
    case RDMA_USER_CM_CMD_MIGRATE_ID:
        if (!call.old_channel) fail(EINVAL, "the id's present channel is missing");
        id = &find(call.caller, *call.old_channel, in.migrate.id);
        out.number = migrate(*id, call.channel);
        break;
    case RDMA_USER_CM_CMD_GET_EVENT: return &take_event(call, out.event);
    case RDMA_USER_CM_CMD_QUERY_ROUTE: out.route = query_route(target(in.query), host_); break;
    case RDMA_USER_CM_CMD_INIT_QP_ATTR:
        out.qp = known_qp_attributes(target(in.init_qp_attr), in.init_qp_attr.qp_state);
        break;
    case RDMA_USER_CM_CMD_SET_OPTION: set_option(target(in.set_option), in.set_option); break;
    case RDMA_USER_CM_CMD_BIND_IP: bind(target(in.bind), Endpoint::from(in.bind.addr)); break;
    case RDMA_USER_CM_CMD_LISTEN: listen(target(in.listen), in.listen.backlog); break;
    case RDMA_USER_CM_CMD_RESOLVE_IP:
        resolve_address(target(in.resolve_address), in.resolve_address, call.now);
        break;
    case RDMA_USER_CM_CMD_RESOLVE_ROUTE:
        resolve_route(target(in.resolve_route), in.resolve_route.timeout_ms);
        break;
    case RDMA_USER_CM_CMD_CONNECT: connect(target(in.connect), in.connect, call.now); break;
    case RDMA_USER_CM_CMD_ACCEPT: accept(target(in.accept), in.accept, call.now); break;
    case RDMA_USER_CM_CMD_REJECT: reject(target(in.reject), in.reject, call.now); break;
    case RDMA_USER_CM_CMD_DISCONNECT: disconnect(target(in.disconnect), call.now); break;
    case RDMA_USER_CM_CMD_NOTIFY: notify(target(in.notify), in.notify.event, call.now); break;
    case RDMA_USER_CM_CMD_JOIN_IP_MCAST:
        out.number = static_cast<uint32_t>(join(target(in.join), in.join));
        break;
    case RDMA_USER_CM_CMD_LEAVE_MCAST: out.number = leave(call, Handle{in.destroy.id}); break;
    case abi::kCmWriteEvent: write_event(target(in.write_event), in.write_event); break;
    case abi::kCmResolveIbService:
        require(target(in.resolve_service), {State::bound});
        if (!id->route) fail(EINVAL, "the id has no device yet");
        fail(EOPNOTSUPP, "RoCE has no subnet administrator to ask");
    default: fail(ENOSYS, "command {} is not supported", code);
    }
    return id;
}

Id& Manager::create_id(const Call& call, const rdma_ucm_create_id& command) {
    const ibv_qp_type qp_type = qp_type_for(command);
    Channel& channel = channels_.at(call.channel);
    Id& id = add_id(call.caller);
    id.cookie = command.uid;
    id.channel = call.channel;
    id.choice = channel.choice;
    id.port_space = command.ps;
    id.qp_type = qp_type;
    channel.ids.insert(id.handle);
    return id;
}

Id& Manager::add_id(const Caller& owner) {
    id_quota_.take(owner.pid);
    const Handle handle = next_handle();
    return ids_[handle] = {.handle = handle, .owner = owner, .creator = owner.pid};
}

// librdmacm keeps handles in an int.
Handle Manager::next_handle() {
    Handle handle{};
    while (handle == Handle{} || ids_.contains(handle) || memberships_.contains(handle))
        handle = Handle{++last_handle_ & INT32_MAX};
    return handle;
}

Id& Manager::find(const Caller& caller, ChannelId channel, uint32_t handle) {
    const auto found = ids_.find(Handle{handle});
    if (found == ids_.end()) fail(ENOENT, "there is no id {}", handle);
    if (found->second.channel != channel)
        fail(EINVAL, "id {} belongs to another event channel", handle);
    found->second.owner = caller;
    return found->second;
}

// Returns how many of its events the program has read. The others are withdrawn.
uint32_t Manager::destroy(Id& id, Time now) {
    while (!id.queued_events.empty()) {
        const Handle child = unqueue(id, *id.queued_events.begin()).child;
        if (ids_.contains(child)) destroy(ids_.at(child), now);
    }
    if (id.channel) channels_.at(*id.channel).ids.erase(id.handle);
    for (const Handle membership : id.memberships) {
        memberships_.erase(membership);
        membership_quota_.give_back(id.creator);
    }
    if (connected_ids_.erase(id.comm)) protocol_.destroy(id.comm, now);
    resolving_.erase({id.resolution.next_try, id.handle});
    ports_.release(id);
    id_quota_.give_back(id.creator);
    const uint32_t events_read = id.events_read.by(id.owner.pid);
    ids_.erase(Handle{id.handle});
    return events_read;
}

uint32_t Manager::migrate(Id& id, ChannelId to) {
    Channel& old_channel = channels_.at(*id.channel);
    Channel& new_channel = channels_.at(to);
    old_channel.ids.erase(id.handle);
    new_channel.ids.insert(id.handle);
    id.channel = to;
    // They join the end of the queue.
    for (const uint64_t number : std::exchange(id.queued_events, {})) {
        auto moved = old_channel.events.extract(number);
        id.queued_events.insert(moved.key() = ++last_event_);
        new_channel.events.insert(std::move(moved));
    }
    if (!id.queued_events.empty()) host_.event_queued(to);
    return id.events_read.by(id.owner.pid);
}

// As in Linux, a request that fails before it is accepted raises nothing: the accept fails.
void Manager::post(Id& id, const Event& event) {
    if (id.cookie != 0) post_for(id, id.cookie, event, {});
}

void Manager::post_for(Id& id, uint64_t cookie, Event event, Handle child) {
    event.uid = cookie;
    event.id = static_cast<uint32_t>(ids_.contains(child) ? child : id.handle);
    id.queued_events.insert(++last_event_);
    channels_.at(*id.channel).events[last_event_] = {id.handle, child, event};
    host_.event_queued(*id.channel);
}

void Manager::write_event(Id& id, const abi::CmWriteEvent& command) {
    if (!is_user_event(command.event))
        fail(EINVAL, "event {} is not RDMA_CM_EVENT_USER", command.event);
    if (id.cookie == 0) fail(EINVAL, "a request has no events until it is accepted");
    user_event_quota_.take(id.creator);
    post(id, make_event(command));
}

Manager::Queued Manager::unqueue(Id& id, uint64_t number) {
    const Queued queued = channels_.at(*id.channel).events.extract(number).mapped();
    id.queued_events.erase(number);
    if (is_user_event(queued.event.event)) user_event_quota_.give_back(id.creator);
    if (EventType{queued.event.event} == EventType::connect_request) --id.unread_requests;
    return queued;
}

// Returns the id that the event names.
Id& Manager::take_event(const Call& call, Event& event) {
    Channel& channel = channels_.at(call.channel);
    if (channel.events.empty()) fail(EAGAIN, "no event is waiting");
    Id& counting_id = ids_.at(channel.events.begin()->second.id);
    const Queued queued = unqueue(counting_id, channel.events.begin()->first);
    counting_id.events_read.add(call.caller.pid);
    if (memberships_.contains(queued.child))
        memberships_.at(queued.child).events_read.add(call.caller.pid);

    event = queued.event;
    Id& named = ids_.at(Handle{event.id});
    named.channel = call.channel;
    channel.ids.insert(named.handle);
    return named;
}

void Manager::require(const Id& id, std::initializer_list<State> states) {
    if (std::max(states) >= State::connecting) require_not_ended(id);
    if (!std::ranges::contains(states, id.state)) fail(EINVAL, "the id {}", describe(id.state));
}

void Manager::expire(Time now) {
    while (!resolving_.empty() && resolving_.begin()->first <= now)
        retry_resolving(ids_.at(resolving_.begin()->second), now);
    protocol_.expire(now);
    drain_protocol(now);
}

Time Manager::next_deadline() const {
    return std::min(protocol_.next_deadline(),
                    resolving_.empty() ? kNever : resolving_.begin()->first);
}

Census Manager::census() const {
    Census census{channels_.size(),         ids_.size(),
                  memberships_.size(),      protocol_.connections(),
                  protocol_.in_time_wait(), protocol_.counters()};
    for (const auto& [handle, id] : ids_) {
        if (id.state == State::listening)
            census.listeners.push_back({id.local, id.port_space, id.owner});
    }
    return census;
}

}  // namespace uroce::cm
