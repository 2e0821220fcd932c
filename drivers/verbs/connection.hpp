// One process's connection to the daemon, for one context. A forked child makes its own, and so
// does a process that has closed these descriptors.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "abi/commands.hpp"
#include "abi/socket.hpp"
#include "shim/open_file.hpp"
#include "shim/reply_page.hpp"
#include "verbs/mappings.hpp"

namespace uroce::verbs {

class Connection {
public:
    explicit Connection(const std::string& socket_path)
        : socket_(shim::move_aside(abi::connect_to(socket_path))) {}
    Connection(const Connection&) = delete;
    ~Connection() { close(); }

    // Gives OpenDevice or JoinContext. Keeps the eventfds, and returns the other descriptors.
    template <class Command>
    std::vector<Fd> enter(Command command, typename Command::Reply& reply) {
        std::vector<Fd> files = introduce_process(command.process);
        std::vector<int> numbers;
        numbers.reserve(files.size());
        for (const Fd& file : files) numbers.push_back(file.get());
        reply = abi::call(socket_.fd(), command, numbers, &files);
        keep_wake_events(files);
        reply_page_ = shim::open_reply_page(socket_.fd());
        return files;
    }

    int descriptor() const { return socket_.fd(); }
    // See MemoryMap. An inherited one would show the parent's.
    shim::OpenFile spare_maps() const {
        if (is_inherited() || !maps_.is_still_open()) return {};
        return maps_;
    }
    bool is_inherited() const { return process_ != ::getpid(); }
    bool is_usable() const { return !is_inherited() && socket_.is_still_open(); }

    // These two neither allocate nor throw.
    void exchange(abi::Exchange& exchange, abi::Op op, std::span<const std::byte> request,
                  std::span<const int> descriptors = {});
    template <class Command>
    std::optional<typename Command::Reply> try_call(const Command& command) {
        if (!is_usable()) return std::nullopt;
        typename Command::Reply reply{};
        abi::Exchange answer(std::as_writable_bytes(std::span(&reply, 1)));
        exchange(answer, Command::kOp, std::as_bytes(std::span(&command, 1)));
        return answer.error() ? std::nullopt : std::optional(reply);
    }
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
    shim::OwnedFile socket_;
    const shim::OwnedFile maps_{shim::move_aside(open_maps())};
    std::vector<WakeEvent> wake_events_;
    Mapping reply_page_;
    std::mutex lock_;
};

}  // namespace uroce::verbs
