// One connection to the daemon's socket, and so one process.
#pragma once

#include <memory>
#include <optional>

#include "abi/socket.hpp"
#include "objects/account.hpp"
#include "objects/client_memory.hpp"
#include "objects/event_loop.hpp"
#include "objects/explanations.hpp"
#include "server/commands.hpp"
#include "worker/capture.hpp"

namespace uroce::server {

class Server;

class Session : public std::enable_shared_from_this<Session> {
public:
    // Takes the socket, unless it throws because the client's account has no descriptors left.
    Session(Server& server, Fd& socket, bool manages);
    Session(const Session&) = delete;
    ~Session();

    objects::Owner owner() const { return {peer.uid, peer.pid, run}; }
    void enter(std::shared_ptr<objects::Context> entered, const abi::Process& process,
               std::vector<Fd> descriptors);
    // For a process that comes back on a new connection.
    bool belongs_to(const abi::Process& process) const;
    void take_over(Session& earlier);
    // After this, nothing touches the process's memory.
    void release_memory();
    void leave();
    // If the other end has closed, handles that now and not when the event loop gets to it.
    void reap();
    bool keeps_daemon_alive() const { return holds || context; }

    Server& server;
    const ucred peer;
    const objects::Viewer viewer;
    const std::shared_ptr<objects::Account> account;
    uint64_t run = 0;
    bool holds = false;
    std::shared_ptr<objects::ClientMemory> memory;
    std::shared_ptr<objects::Context> context;
    std::optional<objects::Explanations::Follower> follower;
    std::optional<worker::Capture::Id> capture;
    Mapping reply_page;

private:
    // A command that waits for a neighbor gets its reply on a socket of its own.
    struct Deferral {
        objects::Account::Claim descriptor;
        Fd socket;
    };
    using Deferred = std::shared_ptr<Deferral>;

    void on_readable();
    void on_hang_up();
    void on_process_end();
    void leave_once_memory_has_gone(Duration next_look);
    void execute(abi::Message message, const Deferred& deferred);
    void await(const addressing::Path& path, abi::Message message, Deferred deferred);
    void fail_command(const Deferred& deferred, const CommandInfo* command, const Error& error,
                      abi::Blame blame);
    void reply(const Deferred& deferred, int error, std::string_view body,
               const Call* call = nullptr);
    void disconnect();
    void end_if_over();

    const objects::Account::Claim descriptors_;
    Fd socket_;
    Fd process_;
    std::optional<objects::EventLoop::Watch> readable_;
    std::optional<objects::EventLoop::Watch> process_end_;
    bool outlives_connection_ = false;
};

}  // namespace uroce::server
