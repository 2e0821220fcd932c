// One process's connection to the daemon, for one context. A forked child makes its own, and so
// does a process that has closed these descriptors.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "abi/commands.hpp"
#include "abi/socket.hpp"
#include "verbs/descriptor.hpp"
#include "verbs/mappings.hpp"

namespace uroce::verbs {

class Connection {
public:
    explicit Connection(const std::string& socket_path) : socket_(abi::connect_to(socket_path)) {}
    Connection(const Connection&) = delete;
    ~Connection() { close(); }

    // Gives OpenDevice or JoinContext. Keeps the eventfds, and returns the other descriptors.
    template <class Command>
    std::vector<Fd> enter(Command command, typename Command::Reply& reply) {
        std::vector<Fd> files = introduce_process(command.process);
        std::vector<int> numbers;
        numbers.reserve(files.size());
        for (const Fd& file : files) numbers.push_back(file.get());
        reply = abi::call(socket_.number(), command, numbers, &files);
        keep_wake_events(files);
        return files;
    }

    int descriptor() const { return socket_.number(); }
    // For when the program can open no more files, or has left /proc behind. -1 if it is gone.
    int spare_maps() const { return maps_.still_holds() ? maps_.number() : -1; }
    bool is_inherited() const { return process_ != ::getpid(); }
    bool is_usable() const { return !is_inherited() && socket_.still_holds(); }

    // Neither allocates nor throws.
    void exchange(abi::Exchange& exchange, abi::Op op, std::span<const std::byte> request,
                  std::span<const int> descriptors = {});
    // False if the program has closed that descriptor.
    bool wake(unsigned worker) const;
    void close();

    // For those who may be using it still.
    std::unique_ptr<Connection> earlier;

private:
    static std::vector<Fd> introduce_process(abi::Process& process);
    void keep_wake_events(std::vector<Fd>& files);
    struct WakeEvent {
        int number;
        int mark;
    };
    bool owns(WakeEvent event) const;

    const pid_t process_ = ::getpid();
    GuestFd socket_;
    const GuestFd maps_{open_maps()};
    std::vector<WakeEvent> wake_events_;
    std::mutex lock_;
};

}  // namespace uroce::verbs
