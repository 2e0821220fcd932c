#include "objects/device.hpp"

#include <algorithm>

#include "addressing/ip.hpp"
#include "objects/context.hpp"
#include "objects/queue_pair.hpp"

namespace uroce::objects {
namespace {

using namespace std::chrono_literals;
using addressing::Address;

constexpr Duration kLinkPollInterval = 50ms;

__be64 guid_of(wire::Mac mac) {
    return wire::load_raw<__be64>(&wire::Gid::link_local(mac).bytes[8]);
}

std::pair<wire::Gid, wire::VlanId> identity(const Address& address) {
    return {address.ip, address.vlan};
}

}  // namespace

Device::Device(Services& services, unsigned index, const config::Device& config,
               Attachment attachment)
    : services(services),
      index(index),
      config(config),
      guid(guid_of(config.mac.value_or(attachment.settings().mac))),
      qps_on_worker(services.workers.size()),
      attachment_(std::move(attachment)),
      underlying_(attachment_.settings()),
      nic_{.name = config.name,
           .index = index,
           .port = *attachment_.port,
           .pool = services.pool,
           .faults = services.faults,
           .capture = services.capture,
           .accepts_bad_icrc = config.accept_bad_icrc,
           .soft_roce_flush_icrc = config.soft_roce_flush_icrc},
      stack_(settings_with({}),
             [this](wire::Bytes frame) { send(frame, addressing::NextHop::kPort); }) {
    nic_.wake_control = [&] { services.loop.wake(); };
    nic_.explain_drop = [this](const std::string& text) {
        this->services.explanations.add({}, abi::Blame::elsewhere, name() + " " + text);
    };
    nic_.apply_fault = [this](const fault::Hit& hit) {
        this->services.loop.post([this, hit] { apply(hit); });
    };
    nic_.tables.congestion_control = config.congestion_control;

    for (worker::Worker& worker : services.workers) {
        nic_.queues.push_back(&queues_.emplace_back(nic_, worker));
        worker.add_queue(queues_.back());
    }
    publish_addresses();
    if (attachment_.changes >= 0)
        changes_.emplace(services.loop, attachment_.changes, [this] {
            underlying_ = attachment_.settings();
            next_link_poll_ = {};
            reconfigure(edits_);
        });
    services.loop.add_ticker([this](Time now) { return tick(now); });
}

void Device::on_worker(unsigned worker, const std::function<void(transport::Engine&)>& function) {
    services.workers[worker].call([&] {
        transport::Engine& engine = queues_[worker].engine();
        engine.set_time(Clock::now());
        function(engine);
    });
}

std::vector<std::pair<std::string_view, uint64_t>> Device::counters() {
    transport::Counters sum;
    Duration busy{};
    for (worker::Worker& worker : services.workers)
        worker.call([&] {
            sum += queues_[worker.index].counters();
            busy += queues_[worker.index].busy_time();
        });
    sum[transport::Counter::rx_drop_other_protocol] += other_frames_dropped_;

    std::vector<std::pair<std::string_view, uint64_t>> counters;
    counters.reserve(sum.values.size());
    for (size_t i = 0; i < sum.values.size(); ++i)
        counters.emplace_back(transport::kCounterNames[i], sum.values[i]);
    counters.emplace_back("rx_drop_port_missed", nic_.port.missed());
    counters.emplace_back("busy_cycles", worker::cycles_in(busy));
    return counters;
}

addressing::Path Device::resolve(const ibv_ah_attr& vector, uint16_t port_without_flow_label) {
    const ibv_global_route& grh = vector.grh;
    if (!vector.is_global) fail(EINVAL, "is_global is 0, but RoCE needs a GRH with a GID");
    if (vector.port_num != 1) fail(EINVAL, "port_num is {}; the only port is 1", vector.port_num);
    try {
        return stack_.resolve(
            {.gid_index = grh.sgid_index,
             .destination = wire::Gid::from_bytes(grh.dgid.raw),
             .flow_label = grh.flow_label,
             .hop_limit = grh.hop_limit,
             .traffic_class = grh.traffic_class,
             .sl = vector.sl,
             .udp_source_port = grh.flow_label ? uint16_t{0} : port_without_flow_label},
            Clock::now());
    } catch (const Error& error) {
        // A missing GID is routine for a query, and a mistake here.
        if (error.code() == ENODATA) throw Error(EINVAL, error.what());
        throw;
    }
}

void Device::send_datagram(const addressing::Path& path, const wire::Headers& headers,
                           wire::Bytes payload) {
    std::array<uint8_t, wire::kMaxFrameSize> buffer;
    const uint64_t target = path.next_hop->target;
    const wire::OutgoingFrame outgoing = path.header.build(buffer, headers, payload.size());
    wire::store_raw(buffer.data(), wire::Mac::from_integer(target));
    std::ranges::copy(payload, outgoing.payload.begin());
    outgoing.append_icrc();
    send(outgoing.frame, target);
}

void Device::send(wire::Bytes frame, uint64_t target) {
    services.workers[0].call([&] { queues_[0].send(frame, target); });
}

void Device::attach(const wire::Gid& group, transport::Qp& qp) {
    const auto known = groups_.find(group);
    if (known == groups_.end() && groups_.size() == abi::kMaxMulticastGroups)
        fail(ENOMEM, "the device already has {} multicast groups", groups_.size());
    if (known != groups_.end() && known->second.size() == abi::kMaxQpsPerGroup)
        fail(ENOMEM, "group {} already has {} QPs", group.to_string(), abi::kMaxQpsPerGroup);
    stack_.join(group, Clock::now());
    groups_[group].push_back(&qp);
    publish_members(group);
}

void Device::detach(const wire::Gid& group, transport::Qp& qp) {
    stack_.leave(group, Clock::now());
    std::erase(groups_[group], &qp);
    publish_members(group);
}

void Device::publish_members(const wire::Gid& group) {
    worker::GroupMembers members;
    if (groups_[group].empty()) {
        groups_.erase(group);
    } else {
        members = std::make_shared<std::vector<transport::Qp*>>(groups_[group]);
    }
    for (worker::Worker& worker : services.workers)
        worker.call([&] { queues_[worker.index].set_members(group, members); });
    if (!members || members->size() == 1) nic_.port.accept(stack_.macs());
}

addressing::Settings Device::settings_with(const Edits& edits) const {
    addressing::Settings settings = underlying_;
    settings.mac = config.mac.value_or(settings.mac);
    settings.mtu = std::min(config.mtu.value_or(settings.mtu), settings.mtu);
    settings.roce = config.roce;
    settings.neighbors = config.neighbors;

    // Of two that are the same, the one asked for by name stands.
    std::vector<Address> own = config.addresses;
    std::erase_if(own, [&](const Address& a) { return edits.deleted.contains(identity(a)); });
    own.insert(own.end(), edits.added.begin(), edits.added.end());
    std::erase_if(settings.addresses, [&](const Address& address) {
        return edits.deleted.contains(identity(address)) ||
               std::ranges::contains(own, identity(address), identity);
    });
    // A host can have more addresses than the table holds.
    const size_t room = abi::kMaxGids / settings.roce.size() - 1;
    if (settings.addresses.size() > room) settings.addresses.resize(room);
    settings.addresses.insert(settings.addresses.end(), own.begin(), own.end());
    return settings;
}

void Device::add_address(const Address& address) {
    if (stack_.find_local(address.ip, address.vlan))
        fail(EEXIST, "{} already has {}", name(), addressing::describe(address.ip, address.vlan));
    Edits edits = edits_;
    edits.added.push_back(address);
    reconfigure(edits);
}

void Device::delete_address(const wire::Gid& ip, wire::VlanId vlan) {
    const std::pair key(ip, vlan);
    if (!std::ranges::contains(stack_.settings().addresses, key, identity))
        fail(EADDRNOTAVAIL, "{} has no address {}", name(), addressing::describe(ip, vlan));
    Edits edits = edits_;
    if (!std::erase_if(edits.added, [&](const Address& a) { return identity(a) == key; }))
        edits.deleted.insert(key);
    reconfigure(edits);
}

void Device::reconfigure(const Edits& edits) {
    const wire::Mtu old_mtu = active_mtu();
    const bool gids_changed = stack_.configure(settings_with(edits), Clock::now());
    edits_ = edits;
    publish_addresses();
    if (gids_changed || old_mtu != active_mtu()) on_change();
    if (gids_changed) raise(IBV_EVENT_GID_CHANGE);
}

void Device::publish_addresses() {
    nic_.tables.active_mtu = wire::Mtu::for_ethernet(stack_.settings().mtu);
    for (worker::Worker& worker : services.workers)
        worker.call([&] { queues_[worker.index].set_filter(stack_.filter()); });
    nic_.port.accept(stack_.macs());
}

void Device::plug(bool in) {
    const bool was_up = link().up;
    nic_.plugged_in = in;
    services.await_workers();
    link_changed(was_up);
}

void Device::apply(const fault::Hit& hit) {
    if (hit.action == fault::Action::flap && nic_.plugged_in) {
        plug(false);
        services.loop.after(hit.time, [this] { plug(true); });
    }
    if (const auto qp = qps.find(hit.qpn); hit.action == fault::Action::qp_error && qp != qps.end())
        qp->second->force_error(hit.rule);
}

void Device::link_changed(bool was_up) {
    if (link().up == was_up) return;
    if (!was_up) stack_.announce(Clock::now());
    on_change();
    raise(was_up ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE);
}

void Device::raise(ibv_event_type event) const {
    for (Context* context : contexts) context->async_events.post({.type = event});
}

Time Device::tick(Time now) {
    if (now >= next_link_poll_) {
        const bool was_up = link().up;
        link_ = nic_.port.link();
        next_link_poll_ = nic_.port.is_internal() ? kNever : now + kLinkPollInterval;
        link_changed(was_up);
    }
    receive_frames(now);
    if (stack_.next_deadline() <= now) stack_.tick(now);
    const bool more = !nic_.management_datagrams.empty() || !nic_.other_frames.empty();
    return more ? now : std::min(next_link_poll_, stack_.next_deadline());
}

void Device::receive_frames(Time now) {
    const auto drain = [](worker::FrameRing& ring, auto receive) {
        rte_mbuf* frame = nullptr;
        for (int left = 64; left > 0 && ring.pop({&frame, 1}); --left) {
            const std::unique_ptr<rte_mbuf, void (*)(rte_mbuf*)> owner(frame, worker::free_frame);
            receive(worker::contents(frame));
        }
    };
    drain(nic_.other_frames,
          [&](wire::Bytes frame) { other_frames_dropped_ += !stack_.receive(frame, now); });
    drain(nic_.management_datagrams, [&](wire::Bytes frame) {
        wire::Packet packet;
        wire::parse(frame, packet);
        const addressing::Match match = stack_.filter()->match(packet.envelope);
        if (match && on_management_datagram) on_management_datagram(packet, match.gid_index);
    });
}

}  // namespace uroce::objects
