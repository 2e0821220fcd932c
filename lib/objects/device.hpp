// One RDMA device, as the control plane has it: its port, its addresses and its link.
#pragma once

#include <deque>
#include <map>
#include <set>

#include "addressing/stack.hpp"
#include "config/config.hpp"
#include "objects/services.hpp"
#include "worker/device_queue.hpp"

namespace uroce::objects {

class Context;
class QueuePair;
struct XrcDomain;

// What carries a device's frames, and what that says about the network.
struct Attachment {
    std::unique_ptr<worker::Port> port;
    std::string description;
    // The configuration's addresses come on top of these.
    std::function<addressing::Settings()> settings;
    int changes = -1;  // readable until settings() is called again
};

class Device {
public:
    Device(Services& services, unsigned index, const config::Device& config, Attachment attachment);
    Device(const Device&) = delete;

    const std::string& name() const { return config.name; }
    const std::string& port_description() const { return attachment_.description; }
    addressing::Stack& stack() { return stack_; }
    const addressing::Stack& stack() const { return stack_; }
    transport::DeviceTables& tables() { return nic_.tables; }
    wire::Mtu active_mtu() const { return nic_.tables.active_mtu; }
    worker::Port::Link link() const { return {link_.up && nic_.plugged_in, link_.megabits}; }
    worker::DeviceQueue& queue(unsigned worker) { return queues_[worker]; }
    abi::Capabilities limits() const { return services.faults.limits(name()); }

    // Runs `function` on that worker, between turns.
    void on_worker(unsigned worker, const std::function<void(transport::Engine&)>& function);
    std::vector<std::pair<std::string_view, uint64_t>> counters();

    // Throws if the address vector is wrong. The next hop may still be unknown.
    addressing::Path resolve(const ibv_ah_attr& vector, uint16_t port_without_flow_label);
    void send_datagram(const addressing::Path& path, const wire::Headers& headers,
                       wire::Bytes payload);
    void attach(const wire::Gid& group, transport::Qp& qp);
    void detach(const wire::Gid& group, transport::Qp& qp);

    void add_address(const addressing::Address& address);
    void delete_address(const wire::Gid& ip, wire::VlanId vlan);
    void plug(bool in);
    void apply(const fault::Hit& hit);

    Services& services;
    const unsigned index;
    const config::Device config;
    const __be64 guid;

    // For datagrams to QP 1, with the index of the GID at which they arrived.
    std::function<void(const wire::Packet&, uint8_t gid_index)> on_management_datagram;
    // After the link, the MTU or the GIDs have changed.
    std::function<void()> on_change;

    // These enter and remove themselves.
    std::set<Context*> contexts;
    std::map<uint32_t, QueuePair*> qps;
    std::vector<unsigned> qps_on_worker;
    std::map<std::pair<dev_t, ino_t>, std::weak_ptr<XrcDomain>> xrc_domains;

private:
    // What `uroce address` has changed.
    struct Edits {
        std::vector<addressing::Address> added;
        std::set<std::pair<wire::Gid, wire::VlanId>> deleted;
    };

    addressing::Settings settings_with(const Edits& edits) const;
    void reconfigure(const Edits& edits);
    void publish_addresses();
    void publish_members(const wire::Gid& group);
    void send(wire::Bytes frame, uint64_t target);
    Time tick(Time now);
    void receive_frames(Time now);
    void link_changed(bool was_up);
    void raise(ibv_event_type event) const;

    Attachment attachment_;
    addressing::Settings underlying_;
    Edits edits_;
    worker::Nic nic_;
    std::deque<worker::DeviceQueue> queues_;
    addressing::Stack stack_;
    std::map<wire::Gid, std::vector<transport::Qp*>> groups_;
    std::optional<EventLoop::Watch> changes_;
    worker::Port::Link link_;
    Time next_link_poll_;
    uint64_t other_frames_dropped_ = 0;
};

}  // namespace uroce::objects
