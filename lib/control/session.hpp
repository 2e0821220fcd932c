// One connection to the daemon's socket, and so one process.
#pragma once

#include <memory>
#include <optional>

#include "abi/socket.hpp"
#include "control/account.hpp"
#include "control/commands.hpp"
#include "control/event_loop.hpp"
#include "control/explanations.hpp"
#include "memory/process_memory.hpp"
#include "worker/capture.hpp"

namespace uroce::control {

class Server;

class Session : public std::enable_shared_from_this<Session> {
public:
    // Takes the socket, unless it throws because the party has no room for one more.
    Session(Server& server, Fd& socket, bool manages);
    Session(const Session&) = delete;
    ~Session();

    Owner owner() const { return {peer.uid, peer.pid, run}; }
    void enter(std::shared_ptr<Context> entered, Fd memory_file, uint64_t probe_address);
    void leave();
    // Serves the connection now if its other end has closed.
    void reap();
    bool keeps_daemon_alive() const { return holds || context; }

    Server& server;
    const ucred peer;
    const Viewer viewer;
    const std::shared_ptr<Account> account;
    uint64_t run = 0;
    bool holds = false;
    std::shared_ptr<memory::ProcessMemory> memory;
    std::shared_ptr<Context> context;
    std::optional<Explanations::Follower> follower;
    std::optional<worker::Capture::Id> capture;

private:
    void on_readable();
    void on_process_end();
    void execute(abi::Message message, bool first_attempt);
    void await(const addressing::Path& path, abi::Message message);
    void refuse(const CommandInfo* command, const Error& error, abi::Blame blame);
    void reply(int error, std::string_view body, const Call* call = nullptr);
    void disconnect();
    void end_if_over();

    const Account::Claim descriptors_;
    Fd socket_;
    Fd process_;
    std::optional<EventLoop::Watch> readable_;
    std::optional<EventLoop::Watch> process_end_;
    bool awaiting_ = false;
};

}  // namespace uroce::control
