// Connects the connection manager to programs, devices and the clock.
#pragma once

#include "cm/manager.hpp"
#include "objects/event_loop.hpp"
#include "objects/explanations.hpp"
#include "server/cm_pipes.hpp"
#include "server/commands.hpp"

namespace uroce::server {

class Server;

class CmService final : private cm::Host {
public:
    // The server has all of its devices.
    explicit CmService(Server& server);
    CmService(const CmService&) = delete;

    // Takes the commands from abi::Op::first_cm on, and returns the reply.
    std::string serve(Call& call, abi::Op op, std::string_view request);
    // Disconnects every peer, and gives them a moment to answer. The workers must still run.
    void close_all();

    cm::Census census() const { return manager_.census(); }
    // Datagrams for QP 1 with the wrong opcode, P_Key or Q_Key.
    uint64_t misaddressed() const { return misaddressed_; }

private:
    abi::Empty open(Call& call, const abi::OpenCmChannel& command);
    abi::CmCommand::Reply execute(const Call& call, const abi::CmCommand& command);
    void refresh(cm::ChannelId channel, const Fd& read_end) const;
    void close(cm::ChannelId channel);
    void close_abandoned();
    void receive(unsigned device, const wire::Packet& packet, uint8_t gid_index);
    void deliver(unsigned device, uint8_t gid_index, const wire::Envelope& envelope,
                 wire::Bytes mad, Time deadline);
    Time tick(Time now);

    unsigned device_count() const override;
    cm::DeviceView device(unsigned index) override;
    bool kernel_has(const cm::Endpoint& address) const override;
    bool kernel_has_route_to(const cm::Endpoint& address) const override;
    void send(unsigned device, const addressing::Path& path, const cm::Mad& mad) override;
    void event_queued(cm::ChannelId channel) override { pipes_.announce(channel); }
    void explain(const cm::Caller& to, abi::Blame blame, std::string text) override;

    Server& server_;
    CmPipes pipes_;
    cm::Manager manager_;
    objects::EventLoop::Watch abandoned_;
    wire::Psn next_psn_;
    uint64_t misaddressed_ = 0;
    unsigned requests_held_ = 0;
};

inline objects::Owner owner_of(const cm::Caller& caller) {
    return {caller.uid, caller.pid, caller.run};
}

}  // namespace uroce::server
