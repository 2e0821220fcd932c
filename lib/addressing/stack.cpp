#include "addressing/stack.hpp"

#include <algorithm>
#include <set>

#include "addressing/arp.hpp"
#include "addressing/groups.hpp"
#include "addressing/hops.hpp"
#include "addressing/ip.hpp"
#include "addressing/neighbor_discovery.hpp"
#include "addressing/ping.hpp"
#include "base/error.hpp"

namespace uroce::addressing {
namespace {

using wire::Gid;
using wire::Mac;

std::optional<uint8_t> index_of(const GidEntry* entry) {
    return entry ? std::optional(entry->index) : std::nullopt;
}

void check_destination(const GidEntry& source, const Gid& destination) {
    if (!is_unicast(destination) && !destination.is_multicast())
        fail(EINVAL, "{} is neither a unicast address nor a group", destination.to_string());
    // A GRH can hold any two GIDs, and these need no IP to find their MAC.
    if (source.type == wire::RoceType::v1 &&
        (destination.is_multicast() || destination.is_link_local()))
        return;
    if (!same_family(source.address, destination))
        fail(EINVAL, "destination {} is not in the family of source GID {}, which is {}",
             destination.to_string(), source.index, source.address.to_string());
}

// Programs pass 0 or 1 without thought, because Linux puts the route's limit in its place. It
// leaves that of multicast alone.
uint8_t wire_hop_limit(const PathRequest& request) {
    if (request.hop_limit > 1) return request.hop_limit;
    return request.destination.is_multicast() ? 1 : kDefaultHopLimit;
}

Path make_path(const GidEntry& source, const PathRequest& request,
               std::shared_ptr<const NextHop> next_hop) {
    const wire::Envelope envelope{
        .ethernet = {.source = source.mac,
                     .vlan = source.vlan,
                     .priority = static_cast<uint8_t>(request.sl & 7)},
        .network = source.network(),
        .source = source.address,
        .destination = request.destination,
        .traffic_class = request.traffic_class,
        .hop_limit = wire_hop_limit(request),
        .flow_label = request.flow_label & wire::kFlowLabelMask,
        .udp_source_port = request.udp_source_port
                               ? request.udp_source_port
                               : wire::udp_port_from_flow_label(request.flow_label),
    };
    return {envelope, wire::HeaderTemplate(envelope), std::move(next_hop), source.index};
}

}  // namespace

struct Stack::Parts {
    explicit Parts(Send send) : link{table, std::move(send)} {}

    // Returns the table that was replaced.
    GidTable adopt(Settings wanted) {
        validate(wanted);
        GidTable old = std::exchange(table, table.updated(wanted));
        settings = std::move(wanted);
        routes = Routes(table, settings.routes);
        if (!table.looks_like(old)) filter = std::make_shared<ReceiveFilter>(table);
        return old;
    }

    void probe(const NeighborKey& neighbor, std::optional<Mac> mac) const {
        const GidEntry* from = nearest(table.entries(), neighbor.ip, neighbor.vlan);
        if (!from) return;
        (neighbor.ip.is_ipv4() ? send_arp_request : send_solicitation)(link, *from, neighbor.ip,
                                                                       mac);
    }

    // Corrects the caches of neighbours who knew an address under another MAC.
    void announce_addresses(const GidTable& already_known) const {
        for (const GidEntry& entry : table.entries()) {
            const GidEntry* known = already_known.find(entry.address, entry.vlan);
            const bool is_twin = table.find(entry.address, entry.vlan) != &entry;
            if ((known && known->mac == entry.mac) || is_twin || entry.kernel_answers ||
                is_loopback(entry.address))
                continue;
            if (entry.address.is_ipv4())
                send_arp_request(link, entry, entry.address, std::nullopt);
            else
                send_advertisement(link, entry);
        }
    }

    bool owns(Mac mac) const { return std::ranges::count(table.entries(), mac, &GidEntry::mac); }

    bool dispatch(wire::Bytes frame, Time now) {
        wire::Ethernet ethernet;
        wire::EtherType type{};
        const size_t header_size = wire::parse_ethernet(frame, ethernet, type);
        // A promiscuous port shows other hosts' frames, and a shared one our own.
        if (header_size == 0 || ethernet.source.is_group() || owns(ethernet.source) ||
            !(ethernet.destination.is_group() || owns(ethernet.destination)))
            return false;

        const wire::Bytes payload = frame.subspan(header_size);
        if (type == wire::EtherType::arp)
            return receive_arp(link, neighbors, ethernet, payload, now);
        const auto datagram = parse_datagram(ethernet, type, payload);
        return datagram && (receive_discovery(link, neighbors, *datagram, now) ||
                            receive_ping(link, *datagram) || groups.receive(*datagram, now));
    }

    Settings settings;
    GidTable table;
    Routes routes;
    std::shared_ptr<const ReceiveFilter> filter;
    Link link;
    Neighbors neighbors{[this](const NeighborKey& key, std::optional<Mac> mac) { probe(key, mac); },
                        [this](const NeighborKey& key) { hops.neighbor_changed(key); }};
    Hops hops{settings, table, routes, neighbors};
    Groups groups{link};
};

Stack::Stack(Settings settings, Send send) : parts_(std::make_unique<Parts>(std::move(send))) {
    parts_->adopt(std::move(settings));
}

Stack::~Stack() = default;

bool Stack::configure(Settings settings, Time now) {
    if (settings == parts_->settings) return false;
    const GidTable old = parts_->adopt(std::move(settings));
    const bool changed = !parts_->table.looks_like(old);
    if (changed) {
        parts_->groups.announce(now);
        parts_->announce_addresses(old);
    }
    parts_->hops.settings_changed(now);
    parts_->hops.run_callbacks();
    return changed;
}

const Settings& Stack::settings() const { return parts_->settings; }

void Stack::announce(Time now) {
    parts_->groups.announce(now);
    parts_->announce_addresses({});
    parts_->neighbors.retry_all(now);
}

const GidEntry& Stack::gid(uint32_t index) const { return parts_->table.at(index); }

const std::vector<GidEntry>& Stack::gids() const { return parts_->table.entries(); }

std::optional<uint8_t> Stack::find_local(const Gid& address,
                                         std::optional<wire::VlanId> vlan) const {
    return index_of(parts_->table.find(address, vlan));
}

std::optional<uint8_t> Stack::find_source(const Gid& destination,
                                          std::optional<wire::VlanId> vlan) const {
    return index_of(parts_->routes.source(parts_->table, destination, vlan));
}

Path Stack::resolve(const PathRequest& request, Time now) {
    const GidEntry& source = gid(request.gid_index);
    check_destination(source, request.destination);
    return make_path(source, request, parts_->hops.get(source, request.destination, now));
}

void Stack::when_resolved(const Path& path, Resolved callback) {
    parts_->hops.when_resolved(*path.next_hop, std::move(callback));
}

void Stack::join(const Gid& group, Time now) { parts_->groups.join(group, now); }

void Stack::leave(const Gid& group, Time now) { parts_->groups.leave(group, now); }

std::vector<Mac> Stack::macs() const {
    std::set<Mac> macs;
    for (const GidEntry& entry : gids()) macs.insert(entry.mac);
    for (const Gid& group : parts_->groups.listened_to()) macs.insert(group_mac(group));
    return {macs.begin(), macs.end()};
}

std::shared_ptr<const ReceiveFilter> Stack::filter() const { return parts_->filter; }

bool Stack::receive(wire::Bytes frame, Time now) {
    const bool ours = parts_->dispatch(frame, now);
    parts_->hops.run_callbacks();
    return ours;
}

void Stack::tick(Time now) {
    parts_->hops.tick(now);
    parts_->neighbors.tick(now);
    parts_->groups.tick(now);
    parts_->hops.run_callbacks();
}

Time Stack::next_deadline() const {
    return std::min({parts_->hops.next_deadline(), parts_->neighbors.next_deadline(),
                     parts_->groups.next_deadline()});
}

}  // namespace uroce::addressing
