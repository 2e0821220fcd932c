// An id's options, addresses, route and multicast groups.
#include "addressing/ip.hpp"
#include "cm/manager.hpp"

namespace uroce::cm {
namespace {

constexpr uint32_t kMaxBacklog = 1024;
constexpr uint8_t kMaxTimeoutCode = 31;

template <class T>
T option_value(const rdma_ucm_set_option& command) {
    if (command.optlen != sizeof(T))
        fail(EINVAL, "option {} takes {} bytes, not {}", command.optname, sizeof(T),
             command.optlen);
    return wire::load_raw<T>(reinterpret_cast<const uint8_t*>(&command.optval));
}

// Linux's choice, which spreads connections over UDP source ports.
uint32_t flow_label_for(const Id& id) {
    return id.local.flow_label ? id.local.flow_label
                               : (id.local.port * 31U + id.remote.port) & wire::kFlowLabelMask;
}

wire::Gid group_gid(wire::Gid group, wire::RoceType type) {
    if (group.is_ipv4() && type == wire::RoceType::v1) {
        group.bytes[0] = 0xff;
        group.bytes[1] = 0x0e;
    }
    return group;
}

}  // namespace

void Manager::set_option(Id& id, const rdma_ucm_set_option& command) {
    if (command.level != RDMA_OPTION_ID)
        fail(ENOSYS, "a RoCE device has no options at level {}", command.level);
    switch (command.optname) {
    case RDMA_OPTION_ID_TOS: id.type_of_service = option_value<uint8_t>(command); break;
    case RDMA_OPTION_ID_REUSEADDR: {
        const bool reuse = option_value<int>(command);
        if (!reuse || id.state == State::listening) require(id, {State::idle});
        id.reuse_address = reuse;
        break;
    }
    case RDMA_OPTION_ID_AFONLY:
        require(id, {State::idle, State::bound});
        id.family_only = option_value<int>(command) != 0;
        break;
    case RDMA_OPTION_ID_ACK_TIMEOUT: {
        const auto timeout = option_value<uint8_t>(command);
        if (id.qp_type != IBV_QPT_RC && id.qp_type != IBV_QPT_XRC_SEND)
            fail(EINVAL, "only a reliable sender has an ACK timeout");
        if (timeout > kMaxTimeoutCode)
            fail(EINVAL, "ACK timeout {} is above {}", timeout, kMaxTimeoutCode);
        id.ack_timeout = timeout;
        break;
    }
    default: fail(ENOSYS, "there is no option {}", command.optname);
    }
}

void Manager::bind(Id& id, const Endpoint& local) {
    require(id, {State::idle});
    std::optional<Route> route;
    if (!local.is_deviceless()) {
        const std::optional<Source> source = find_local(host_, id.choice, local);
        if (!source) fail(ENODEV, "no device has the address {}", local.ip.to_string());
        route = Route{*source};
    }
    ports_.bind(id, local);
    id.route = route;
    id.state = State::bound;
}

void Manager::listen(Id& id, uint32_t backlog) {
    if (id.state == State::idle) bind(id, Endpoint::wildcard(AF_INET));
    require(id, {State::bound});
    ports_.claim(id);
    id.backlog = backlog == 0 ? kMaxBacklog : std::min(backlog, kMaxBacklog);
    id.state = State::listening;
}

void Manager::resolve_address(Id& id, const rdma_ucm_resolve_ip& command, Time now) {
    Endpoint remote = Endpoint::from(command.dst_addr);
    if (remote.is_wildcard()) remote.ip = loopback_like(remote.ip);
    if (id.state == State::idle) {
        const bool has_source = command.src_addr.sin6_family != AF_UNSPEC;
        bind(id, has_source ? Endpoint::from(command.src_addr) : Endpoint::wildcard(remote.family));
    }
    require(id, {State::bound});
    if (id.local.family != remote.family ||
        (id.route && !addressing::same_family(id.local.ip, remote.ip)))
        fail(EINVAL, "{} and {} differ in family", id.local.to_string(), remote.to_string());

    const auto source = id.route ? id.route->source : find_source(host_, id.choice, remote);
    if (!source) fail(ENETUNREACH, "no device has a route to {}", remote.ip.to_string());
    const Route route{*source, remote.is_loopback() ? source->gid : remote.ip};
    const addressing::Path path = find_path(host_, route, now);

    if (!id.route) id.local.ip = remote.is_loopback() ? loopback_like(remote.ip) : source->gid;
    if (id.local.ip.is_link_local()) id.local.scope = remote.scope;
    id.remote = remote;
    id.route = route;
    id.state = State::resolving;
    id.resolve_deadline = now + std::chrono::milliseconds(command.timeout_ms);
    resolving_.emplace(id.resolve_deadline, id.handle);

    // The stack forgets a path that nobody holds. The attempt may be over when it calls back.
    auto resolved = [this, path, attempt = std::pair(id.resolve_deadline, id.handle)](bool found) {
        if (resolving_.contains(attempt))
            finish_resolving(ids_.at(attempt.second), found ? 0 : EHOSTUNREACH);
    };
    host_.device(source->device).stack.when_resolved(path, std::move(resolved));
}

void Manager::finish_resolving(Id& id, int error) {
    resolving_.erase({id.resolve_deadline, id.handle});
    id.state = error ? State::bound : State::address_resolved;
    post(id, make_event(error ? EventType::address_error : EventType::address_resolved, -error));
    if (!error) return;
    host_.explain(id.owner, abi::Blame::elsewhere,
                  fmt::format("rdma_resolve_addr: {} on the way from {} to {} got no answer",
                              id.remote.ip.is_ipv4() ? "ARP" : "neighbour discovery",
                              id.local.ip.to_string(), id.remote.ip.to_string()));
}

void Manager::resolve_route(Id& id) {
    require(id, {State::address_resolved});
    id.route->traffic_class = id.type_of_service;
    id.route->flow_label = flow_label_for(id);
    id.mtu = host_.device(id.route->source.device).mtu;
    id.terms.ack_timeout = id.ack_timeout.value_or(kAckTimeout);
    id.state = State::route_resolved;
    post(id, make_event(EventType::route_resolved));
}

// The device joins the group on the network when a QP attaches, which librdmacm sees to.
Handle Manager::join(Id& id, const rdma_ucm_join_ip_mcast& command) {
    const Endpoint group = Endpoint::from(command.addr);
    require(id, {State::bound, State::address_resolved});
    if (!id.is_datagram()) fail(EINVAL, "only an id for UD can join a group");
    if (!id.route) fail(EINVAL, "{} belongs to no device", id.local.ip.to_string());
    if (!group.ip.is_multicast()) fail(EINVAL, "{} is not a group", group.ip.to_string());
    const Source& source = id.route->source;
    if (source.type == wire::RoceType::v2 && !addressing::same_family(source.gid, group.ip))
        fail(EINVAL, "{} and {} differ in family", source.gid.to_string(), group.ip.to_string());

    membership_quota_.take(id.creator);
    const Handle handle = next_handle();
    memberships_[handle] = {id.handle};
    id.memberships.insert(handle);
    const Route route{source, group_gid(group.ip, source.type), id.type_of_service};
    post_for(id, command.uid, make_join_event(route, id.qkey), handle);
    return handle;
}

// Returns how many of its events the program has read.
uint32_t Manager::leave(const Call& call, Handle membership) {
    const auto found = memberships_.find(membership);
    if (found == memberships_.end() || ids_.at(found->second.id).channel != call.channel)
        fail(ENOENT, "the event channel has no such membership");
    Id& id = ids_.at(found->second.id);
    auto& events = channels_.at(call.channel).events;
    std::erase_if(id.queued_events, [&](uint64_t number) {
        return events.at(number).offspring == membership && events.erase(number);
    });
    id.memberships.erase(membership);
    membership_quota_.give_back(id.creator);
    return memberships_.extract(found).mapped().events_read.by(call.caller.pid);
}

}  // namespace uroce::cm
