// Two hosts with a connection manager each, on a link that a seed disturbs, in virtual time.
#pragma once

#include <functional>
#include <map>
#include <random>

#include "cm/manager.hpp"

namespace uroce::cm::test {

using namespace std::chrono_literals;

inline sockaddr_in6 address(const char* ip, uint16_t port = 0) {
    return Endpoint::at(wire::Gid::parse(ip).value(), port).to_sockaddr();
}

class Link {
public:
    Time now{1h};
    double loss = 0;
    double duplication = 0;
    Duration jitter = 0ms;
    std::mt19937 random;

    void later(const std::function<void()>& arrive) { flying_.emplace(now + 1ms, arrive); }
    void disturbed(const std::function<void()>& arrive) {
        for (int copies = chance(loss) ? 0 : 1 + chance(duplication); copies > 0; --copies)
            flying_.emplace(now + 1ms + jitter * (random() % 100) / 100, arrive);
    }
    Time next_arrival() const { return flying_.empty() ? kNever : flying_.begin()->first; }
    void deliver() {
        while (next_arrival() <= now) flying_.extract(flying_.begin()).mapped()();
    }
    bool chance(double rate) { return random() % 1000 < rate * 1000; }

private:
    std::multimap<Time, std::function<void()>> flying_;
};

// Host N has 192.0.2.N, 2001:db8::N, and 198.51.100.N on VLAN 100.
class Machine : public Host {
public:
    Machine(Link& link, uint8_t number)
        : link(link),
          stack(settings(number),
                [this](wire::Bytes frame) {
                    this->link.later([this, copy = std::vector(frame.begin(), frame.end())] {
                        peer->stack.receive(copy, this->link.now);
                    });
                }),
          manager(*this, number),
          guid_(number) {}

    unsigned device_count() const override { return 1; }
    DeviceView device(unsigned) override { return {guid_, mtu, stack}; }
    bool kernel_has(const Endpoint& address) const override {
        return address.ip == wire::Gid::parse("203.0.113.7");
    }
    bool kernel_has_route_to(const Endpoint& address) const override { return kernel_has(address); }
    void event_queued(ChannelId) override {}
    void explain(const Caller&, abi::Blame blame, std::string text) override {
        explained += text + "\n";
        misuses += blame == abi::Blame::program;
    }
    void send(unsigned, const addressing::Path& path, const Mad& mad) override {
        sent.push_back(mad);
        Machine* to = stack.find_local(path.envelope.destination) ? this : peer;
        link.disturbed([to, envelope = path.envelope, mad] { to->receive(envelope, mad); });
    }
    void receive(const wire::Envelope& envelope, const Mad& mad) {
        const auto index = stack.find_local(envelope.destination, envelope.ethernet.vlan);
        manager.receive(0, index.value(), envelope, mad, link.now);
    }

    Link& link;
    Machine* peer = nullptr;
    addressing::Stack stack;
    Manager manager;
    wire::Mtu mtu{5};
    std::string explained;
    unsigned misuses = 0;
    std::vector<Mad> sent;
    uint64_t last_channel = 0;

private:
    static addressing::Settings settings(uint8_t number) {
        const auto ip = [&](const std::string& prefix) {
            return wire::Gid::parse(prefix + std::to_string(number)).value();
        };
        return {.mac = {{2, 0, 0, 0, 0, number}},
                .addresses = {{ip("192.0.2."), 24},
                              {ip("2001:db8::"), 64},
                              {ip("198.51.100."), 24, wire::VlanId(100)}}};
    }

    uint64_t guid_;
};

// An event channel, with the calls of librdmacm.
class Program {
public:
    explicit Program(Machine& machine) : machine_(machine), channel_{++machine.last_channel} {
        machine.manager.open_channel(channel_, kPid, {});
    }
    void exit() { machine_.manager.close_channel(channel_, machine_.link.now); }

    abi::CmResponse call(uint32_t code, const abi::CmArguments& arguments,
                         const Program* old = nullptr) {
        Manager::Call call{{0, kPid}, channel_, {}, machine_.link.now};
        if (old) call.old_channel = old->channel_;
        return machine_.manager.execute(call, code, arguments).response;
    }
    bool has_events() const { return machine_.manager.has_events(channel_); }
    Event event() { return call(RDMA_USER_CM_CMD_GET_EVENT, {}).event; }

    uint32_t create(uint16_t space = RDMA_PS_TCP, uint8_t qp_type = 0) {
        return call(RDMA_USER_CM_CMD_CREATE_ID, {.create_id = {1, 0, space, qp_type}}).number;
    }
    uint32_t destroy(uint32_t id) {
        return call(RDMA_USER_CM_CMD_DESTROY_ID, {.destroy = {.id = id}}).number;
    }
    void set(uint32_t id, uint32_t option, auto value, uint32_t level = RDMA_OPTION_ID) {
        abi::CmSetOption command{{0, id, level, option, sizeof value}};
        std::memcpy(command.value, &value, sizeof value);
        call(RDMA_USER_CM_CMD_SET_OPTION, {.set_option = command});
    }
    uint32_t bind(uint32_t id, const char* ip, uint16_t port) {
        call(RDMA_USER_CM_CMD_BIND_IP, {.bind = {0, address(ip, port), id}});
        return id;
    }
    uint32_t listen(uint32_t id, uint32_t backlog = 0) {
        call(RDMA_USER_CM_CMD_LISTEN, {.listen = {id, backlog}});
        return id;
    }
    void resolve(uint32_t id, const char* ip, uint16_t port, uint32_t timeout_ms = 2000) {
        call(RDMA_USER_CM_CMD_RESOLVE_IP,
             {.resolve_address = {{}, address(ip, port), id, timeout_ms}});
    }
    void route(uint32_t id, uint32_t timeout_ms = 2000) {
        call(RDMA_USER_CM_CMD_RESOLVE_ROUTE, {.resolve_route = {id, timeout_ms}});
    }
    void connect(uint32_t id, rdma_ucm_conn_param parameters = {}, rdma_ucm_ece ece = {}) {
        call(RDMA_USER_CM_CMD_CONNECT, {.connect = {completed(parameters, id), id, 0, ece}});
    }
    void accept(uint32_t id, rdma_ucm_conn_param parameters = {}, rdma_ucm_ece ece = {}) {
        call(RDMA_USER_CM_CMD_ACCEPT, {.accept = {1, completed(parameters, id), id, 0, ece}});
    }
    void reject(uint32_t id) {
        call(RDMA_USER_CM_CMD_REJECT, {.reject = {id, 2, 0, {}, {'n', 'o'}}});
    }
    void disconnect(uint32_t id) { call(RDMA_USER_CM_CMD_DISCONNECT, {.disconnect = {id}}); }
    void write_event(uint32_t id, uint64_t argument, EventType type = EventType::user) {
        call(abi::kCmWriteEvent,
             {.write_event = {id, 0, static_cast<uint32_t>(type), 5, argument}});
    }
    rdma_ucm_query_route_resp query(uint32_t id) {
        return call(RDMA_USER_CM_CMD_QUERY_ROUTE, {.query = {.id = id}}).route;
    }
    ib_uverbs_qp_attr qp(uint32_t id, ibv_qp_state state) {
        return call(RDMA_USER_CM_CMD_INIT_QP_ATTR, {.init_qp_attr = {0, id, state}}).qp;
    }

private:
    static constexpr pid_t kPid = 100;

    // An id's QP has the id's number, unless the test says otherwise.
    static rdma_ucm_conn_param completed(rdma_ucm_conn_param parameters, uint32_t id) {
        if (parameters.qp_num == 0) parameters.qp_num = id;
        parameters.valid = 1;
        return parameters;
    }

    Machine& machine_;
    ChannelId channel_;
};

struct Network {
    Network() {
        a.peer = &b;
        b.peer = &a;
    }

    // Returns false if nothing is due by `limit`, to which the time has then moved.
    bool step(Time limit) {
        Time next = link.next_arrival();
        for (Machine* machine : {&a, &b})
            next =
                std::min({next, machine->manager.next_deadline(), machine->stack.next_deadline()});
        link.now = std::clamp(next, link.now, limit);
        if (next > limit) return false;
        link.deliver();
        for (Machine* machine : {&a, &b}) {
            machine->stack.tick(link.now);
            machine->manager.expire(link.now);
        }
        return true;
    }
    void run(Duration duration) {
        for (const Time limit = link.now + duration; step(limit);) {
        }
    }

    Link link;
    Machine a{link, 1};
    Machine b{link, 2};
    Program client{a};
    Program server{b};
};

}  // namespace uroce::cm::test
