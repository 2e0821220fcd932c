// An id's options, addresses, route and multicast groups.
#include <infiniband/sa.h>
#include <linux/pkt_sched.h>
#include <netinet/ip.h>

#include "addressing/ip.hpp"
#include "cm/manager.hpp"

namespace uroce::cm {
namespace {

constexpr uint32_t kMaxBacklog = 1024;
constexpr Duration kResolveRetryInterval = std::chrono::seconds(1);

template <class T>
T option_value(const abi::CmSetOption& command) {
    if (command.optlen != sizeof(T))
        fail(EINVAL, "option {} takes {} bytes, not {}", command.optname, sizeof(T),
             command.optlen);
    return wire::load_raw<T>(command.value);
}

// The first record that serves as the primary path in both directions.
ibv_path_record primary_path(const abi::CmSetOption& command) {
    constexpr uint32_t kWanted =
        IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL;
    if (command.optlen % sizeof(ibv_path_data) != 0)
        fail(EINVAL, "{} bytes are not a whole number of path records", command.optlen);
    const size_t size = std::min<size_t>(command.optlen, sizeof command.value);
    for (size_t at = 0; at < size; at += sizeof(ibv_path_data)) {
        const auto data = wire::load_raw<ibv_path_data>(command.value + at);
        if (data.flags == kWanted) return data.path;
    }
    fail(EINVAL, "no record is a primary path for both directions");
}

// Linux turns the TOS into a socket priority, by its bits for low delay and high throughput. The
// interface then maps that to an SL, which a device here does one to one.
uint8_t service_level_for(uint8_t type_of_service) {
    const bool low_delay = type_of_service & IPTOS_LOWDELAY;
    if (type_of_service & IPTOS_THROUGHPUT)
        return low_delay ? TC_PRIO_INTERACTIVE_BULK : TC_PRIO_BULK;
    return low_delay ? TC_PRIO_INTERACTIVE : TC_PRIO_BESTEFFORT;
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

void Manager::set_option(Id& id, const abi::CmSetOption& command) {
    if (command.level == RDMA_OPTION_IB && command.optname == RDMA_OPTION_IB_PATH)
        return set_path(id, command);
    if (command.level != RDMA_OPTION_ID)
        fail(ENOSYS, "there is no option {} at level {}", command.optname, command.level);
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
        // Linux takes any value, and a NIC keeps its low five bits.
        id.ack_timeout = timeout & kMaxTimeoutCode;
        if (timeout > kMaxTimeoutCode) {
            host_.explain(
                id.owner, abi::Blame::program,
                fmt::format("rdma_set_option: ACK timeout {} is above {}, and counts as {}",
                            timeout, kMaxTimeoutCode, *id.ack_timeout));
        }
        break;
    }
    default: fail(ENOSYS, "there is no option {}", command.optname);
    }
}

// Takes the place of resolve_route. The path's ends stay those that were resolved.
void Manager::set_path(Id& id, const abi::CmSetOption& command) {
    constexpr uint8_t kValueMask = 0x3f;  // below a field's selector
    const ibv_path_record path = primary_path(command);
    require(id, {State::address_resolved});
    const unsigned mtu_code = path.mtu & kValueMask;
    if (mtu_code < IBV_MTU_256 || mtu_code > IBV_MTU_4096)
        fail(EINVAL, "the path has no MTU, but code {}", mtu_code);
    id.route->traffic_class = path.tclass;
    id.route->service_level = be16toh(path.qosclass_sl) & 0xf;
    id.route->flow_label = be32toh(path.flowlabel_hoplimit) >> 8 & wire::kFlowLabelMask;
    id.route->hop_limit = be32toh(path.flowlabel_hoplimit) & 0xff;
    id.mtu = wire::Mtu(mtu_code);
    id.packet_life_time = path.packetlifetime & kValueMask;
    id.state = State::route_resolved;
    post(id, make_event(EventType::route_resolved));
}

void Manager::bind(Id& id, const Endpoint& local, const Endpoint& remote) {
    require(id, {State::idle});
    std::optional<Route> route;
    if (!local.is_deviceless()) {
        const std::optional<Source> source = find_local(host_, id.choice, local);
        if (!source) {
            fail(host_.kernel_has(local) ? ENODEV : EADDRNOTAVAIL, "no device has the address {}",
                 local.ip.to_string());
        }
        route = Route{*source};
    }
    ports_.bind(id, local, remote);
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
        bind(id, has_source ? Endpoint::from(command.src_addr) : Endpoint::wildcard(remote.family),
             remote);
    }
    require(id, {State::bound});
    if (id.local.family != remote.family ||
        (id.route && !addressing::same_family(id.local.ip, remote.ip)))
        fail(EINVAL, "{} and {} differ in family", id.local.to_string(), remote.to_string());

    const auto source = id.route ? id.route->source : find_source(host_, id.choice, remote);
    if (!source) {
        const std::string why = fmt::format("no device has a route to {}", remote.ip.to_string());
        if (!host_.kernel_has_route_to(remote)) fail(ENETUNREACH, "{}", why);
        // Linux follows the route, and only then finds that its interface has no RDMA device.
        post(id, make_event(EventType::address_error, -ENODEV));
        return host_.explain(id.owner, abi::Blame::elsewhere, "rdma_resolve_addr: " + why);
    }
    const Route route{*source, remote.is_loopback() ? source->gid : remote.ip};
    const addressing::Path path = find_path(host_, route, now);

    id.remote = remote;
    id.state = State::resolving;
    id.resolution = {route, now + std::chrono::milliseconds(command.timeout_ms)};
    await_next_hop(id, path, now);
}

// The stack gives up on a neighbour after a few seconds, but the program's timeout is what counts.
void Manager::await_next_hop(Id& id, const addressing::Path& path, Time now) {
    Resolution& resolution = id.resolution;
    resolving_.erase({resolution.next_try, id.handle});
    resolution.next_try = std::min(resolution.deadline, now + kResolveRetryInterval);
    resolving_.emplace(resolution.next_try, id.handle);

    // The callback holds the path, or the stack would stop resolving it. By the time that it runs,
    // this attempt may have been given up.
    auto resolved = [this, path, attempt = std::pair(resolution.next_try, id.handle)](bool found) {
        if (found && resolving_.contains(attempt)) finish_resolving(ids_.at(attempt.second), 0);
    };
    host_.device(resolution.route.source.device).stack.when_resolved(path, std::move(resolved));
}

void Manager::retry_resolving(Id& id, Time now) {
    if (now >= id.resolution.deadline) return finish_resolving(id, ETIMEDOUT);
    try {
        await_next_hop(id, find_path(host_, id.resolution.route, now), now);
    } catch (const Error& error) {
        finish_resolving(id, error.code());
    }
}

void Manager::finish_resolving(Id& id, int error) {
    const Route& route = id.resolution.route;
    resolving_.erase({id.resolution.next_try, id.handle});
    if (error) {
        id.state = State::bound;
        post(id, make_event(EventType::address_error, -error));
        return host_.explain(
            id.owner, abi::Blame::elsewhere,
            fmt::format("rdma_resolve_addr: {} on the way from {} to {} got no answer",
                        id.remote.ip.is_ipv4() ? "ARP" : "neighbour discovery",
                        route.source.gid.to_string(), id.remote.ip.to_string()));
    }
    if (!id.route)
        id.local.ip = id.remote.is_loopback() ? loopback_like(id.remote.ip) : route.source.gid;
    if (id.local.ip.is_link_local()) id.local.scope = id.remote.scope;
    id.route = route;
    id.state = State::address_resolved;
    post(id, make_event(EventType::address_resolved));
}

void Manager::resolve_route(Id& id, uint32_t timeout_ms) {
    if (timeout_ms == 0) fail(EINVAL, "the timeout is 0");
    require(id, {State::address_resolved});
    id.route->traffic_class = id.type_of_service;
    id.route->service_level = service_level_for(id.type_of_service);
    id.route->flow_label = flow_label_for(id);
    id.mtu = host_.device(id.route->source.device).mtu;
    if (id.ack_timeout > 0) id.packet_life_time = *id.ack_timeout - 1;
    id.state = State::route_resolved;
    post(id, make_event(EventType::route_resolved));
}

// Sends no IGMP or MLD. The device does that when librdmacm attaches the QP to the group.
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
    const Route route{source, group_gid(group.ip, source.type)};
    post_for(id, command.uid, make_join_event(route, kUdpQkey), handle);
    return handle;
}

// Returns how many of its events the program has read.
uint32_t Manager::leave(const Call& call, Handle membership) {
    const auto found = memberships_.find(membership);
    if (found == memberships_.end()) fail(ENOENT, "there is no such membership");
    Id& id = ids_.at(found->second.id);
    if (id.channel != call.channel) fail(EINVAL, "the membership belongs to another event channel");
    auto& events = channels_.at(call.channel).events;
    std::erase_if(id.queued_events, [&](uint64_t number) {
        return events.at(number).child == membership && events.erase(number);
    });
    id.memberships.erase(membership);
    membership_quota_.give_back(id.creator);
    return memberships_.extract(found).mapped().events_read.by(call.caller.pid);
}

}  // namespace uroce::cm
