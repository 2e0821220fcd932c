// Commands and descriptors over a Unix socket of type SOCK_SEQPACKET.
#pragma once

#include <sys/socket.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "abi/environment.hpp"
#include "abi/reply_page.hpp"
#include "base/fd.hpp"

namespace uroce::abi {

// Covers the commands and the rings. Both ends must have the same.
inline constexpr uint32_t kVersion = 2;

inline constexpr size_t kMaxMessageSize = 16384;
inline constexpr size_t kMaxDescriptors = 20;

// Starts every message. A request's body is the command; a reply's is the command's Reply, or
// the reason as text if it failed. A command that has to wait gets EINPROGRESS and a socket, on
// which its reply will come, so that the connection is free for others.
struct MessageHeader {
    uint32_t version = kVersion;
    uint32_t code = 0;  // the Op of a request; the errno value of a reply
};

struct Message {
    MessageHeader header;
    std::string body;
    std::vector<Fd> descriptors;
};

// A path that starts with '@' is in the abstract namespace, which belongs to the network namespace
// and leaves no file behind. This one names the default daemon of this user.
std::string default_socket_path();
// $UROCE_SOCKET, or else the default.
std::string socket_path_from_environment();

// Replaces a socket file that nobody listens on. Fails with EADDRINUSE if somebody does.
Fd listen_on(const std::string& path);
// Refuses a daemon that belongs to neither this user nor root.
Fd connect_to(const std::string& path);
ucred peer_of(int socket);

void send_message(int socket, uint32_t code, std::span<const std::byte> body,
                  std::span<const int> descriptors = {});
// Fails with ECONNRESET once the peer has gone.
Message receive_message(int socket);

// Is told when a reply is so late that its thread will sleep for it, perhaps for ever.
class Waiter {
public:
    virtual void before_blocking() = 0;

protected:
    ~Waiter() = default;
};

// A connection, as one command uses it.
struct Route {
    Route(int socket, ReplyPage* page = nullptr, Waiter* waiter = nullptr)
        : socket(socket), page(page), waiter(waiter) {}

    int socket;
    ReplyPage* page;
    Waiter* waiter;
};

// One request and its reply, in steps. Those before `take` neither allocate nor throw, since the
// shims use them inside munmap, which an allocator calls with its own lock held.
class Exchange {
public:
    explicit Exchange(std::span<std::byte> reply) : reply_(reply) {}

    // Only this uses the connection.
    void ask(Route route, uint32_t op, std::span<const std::byte> request,
             std::span<const int> descriptors);
    void await_if_deferred();

    int error() const { return error_; }
    // Returns the descriptors that came with the reply, or throws the Error.
    std::vector<Fd> take();

private:
    void receive(int socket, int flags = 0);

    std::span<std::byte> reply_;
    std::array<Fd, kMaxDescriptors> descriptors_;
    int error_ = 0;
    // The daemon's reason starts in `reply_`, and goes on here.
    std::array<char, 768> overflow_;
    size_t size_ = 0;
    const char* own_reason_ = nullptr;
};

// Sends a request and waits for its reply. Returns the descriptors that came with it, or throws
// the daemon's Error.
std::vector<Fd> exchange(Route route, uint32_t op, std::span<const std::byte> request,
                         std::span<const int> descriptors, std::span<std::byte> reply);

template <class Command>
typename Command::Reply call(Route route, const Command& command, std::span<const int> sent = {},
                             std::vector<Fd>* received = nullptr) {
    static_assert(std::is_trivially_copyable_v<Command>);
    typename Command::Reply reply{};
    std::vector<Fd> descriptors =
        exchange(route, static_cast<uint32_t>(Command::kOp), std::as_bytes(std::span(&command, 1)),
                 sent, std::as_writable_bytes(std::span(&reply, 1)));
    if (received) *received = std::move(descriptors);
    return reply;
}

}  // namespace uroce::abi
