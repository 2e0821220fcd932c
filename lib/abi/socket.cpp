#include "abi/socket.hpp"

#include <poll.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <array>
#include <cstdlib>
#include <cstring>

#include "base/error.hpp"
#include "base/time.hpp"

namespace uroce::abi {
namespace {

class Address {
public:
    explicit Address(const std::string& path)
        : size_(offsetof(sockaddr_un, sun_path) + path.size()) {
        if (path.empty() || path.size() >= sizeof address_.sun_path)
            fail(ENAMETOOLONG, "socket path '{}' must have 1 to {} bytes", path,
                 sizeof address_.sun_path - 1);
        path.copy(address_.sun_path, path.size());
        if (path[0] == '@') address_.sun_path[0] = 0;
    }
    int bind(const Fd& socket) const { return ::bind(socket.get(), generic(), size_); }
    int connect(const Fd& socket) const {
        return TEMP_FAILURE_RETRY(::connect(socket.get(), generic(), size_));
    }

private:
    const sockaddr* generic() const { return reinterpret_cast<const sockaddr*>(&address_); }

    sockaddr_un address_{.sun_family = AF_UNIX};
    socklen_t size_;
};

Fd new_socket(int flags = 0) {
    return Fd(check(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | flags, 0), "open a socket"));
}

bool is_stale(const std::string& path) {
    struct stat status{};
    if (path[0] == '@' || ::lstat(path.c_str(), &status) != 0) return false;
    if (!S_ISSOCK(status.st_mode)) fail(EEXIST, "{} exists and is not a socket", path);
    return Address(path).connect(new_socket(SOCK_NONBLOCK)) != 0 && errno == ECONNREFUSED;
}

struct alignas(cmsghdr) Ancillary {
    std::array<char, CMSG_SPACE(kMaxDescriptors * sizeof(int))> bytes{};
};

// Most replies come sooner than a sleeping thread can be woken.
void poll_briefly(int socket) {
    const Time deadline = Clock::now() + std::chrono::microseconds(20);
    pollfd status{socket, POLLIN};
    while (::poll(&status, 1, 0) == 0 && Clock::now() < deadline) {
    }
}

}  // namespace

std::string default_socket_path() {
    // A user id means something only within its user namespace.
    struct stat user_namespace{};
    check(::stat("/proc/self/ns/user", &user_namespace), "look at /proc/self/ns/user");
    return fmt::format("@uroce/{}/{}", ::geteuid(), user_namespace.st_ino);
}

std::string socket_path_from_environment() {
    const char* path = std::getenv(kSocketVariable);
    return path && *path ? path : default_socket_path();
}

uint64_t run_from_environment() {
    const char* run = std::getenv(kRunVariable);
    return run ? std::strtoull(run, nullptr, 10) : 0;
}

Fd listen_on(const std::string& path) {
    const Address address(path);
    if (is_stale(path)) ::unlink(path.c_str());
    Fd socket = new_socket(SOCK_NONBLOCK);
    // The file takes its mode from the socket.
    ::fchmod(socket.get(), S_IRUSR | S_IWUSR);
    const std::string action = "listen on " + path;
    check(address.bind(socket), action);
    check(::listen(socket.get(), SOMAXCONN), action);
    return socket;
}

Fd connect_to(const std::string& path) {
    const std::string action = "connect to the daemon at " + path;
    Fd socket = new_socket();
    check(Address(path).connect(socket), action);
    const uid_t owner = peer_of(socket.get()).uid;
    if (owner != ::geteuid() && owner != 0)
        fail(EPERM, "the daemon at {} belongs to user {}", path, owner);
    return socket;
}

ucred peer_of(int socket) {
    ucred peer{};
    socklen_t size = sizeof peer;
    check(::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size), "identify the peer");
    return peer;
}

void send_message(int socket, uint32_t code, std::span<const std::byte> body,
                  std::span<const int> descriptors) {
    MessageHeader header{.code = code};
    iovec parts[] = {{&header, sizeof header}, {const_cast<std::byte*>(body.data()), body.size()}};
    msghdr message{.msg_iov = parts, .msg_iovlen = std::size(parts)};
    Ancillary ancillary;
    if (descriptors.size() > kMaxDescriptors) fail(E2BIG, "too many descriptors for one message");
    if (!descriptors.empty()) {
        message.msg_control = &ancillary;
        message.msg_controllen = CMSG_SPACE(descriptors.size_bytes());
        cmsghdr* rights = CMSG_FIRSTHDR(&message);
        rights->cmsg_len = CMSG_LEN(descriptors.size_bytes());
        rights->cmsg_level = SOL_SOCKET;
        rights->cmsg_type = SCM_RIGHTS;
        std::memcpy(CMSG_DATA(rights), descriptors.data(), descriptors.size_bytes());
    }
    check(TEMP_FAILURE_RETRY(::sendmsg(socket, &message, MSG_NOSIGNAL)), "send a message");
}

Message receive_message(int socket) {
    Message result;
    char body[kMaxMessageSize];
    iovec parts[] = {{&result.header, sizeof result.header}, {body, sizeof body}};
    Ancillary ancillary;
    msghdr message{.msg_iov = parts,
                   .msg_iovlen = std::size(parts),
                   .msg_control = &ancillary,
                   .msg_controllen = sizeof ancillary};
    const size_t size = check(TEMP_FAILURE_RETRY(::recvmsg(socket, &message, MSG_CMSG_CLOEXEC)),
                              "receive a message");

    const cmsghdr* rights = CMSG_FIRSTHDR(&message);
    if (rights && rights->cmsg_level == SOL_SOCKET && rights->cmsg_type == SCM_RIGHTS) {
        for (size_t at = 0; CMSG_LEN(at) < rights->cmsg_len; at += sizeof(int)) {
            int descriptor = -1;
            std::memcpy(&descriptor, CMSG_DATA(rights) + at, sizeof descriptor);
            result.descriptors.emplace_back(descriptor);
        }
    }
    if (size == 0) fail(ECONNRESET, "the other end closed the connection");
    if (message.msg_flags & MSG_CTRUNC) fail(EMFILE, "no room for the descriptors of a message");
    if (size < sizeof result.header || (message.msg_flags & MSG_TRUNC))
        fail(EPROTO, "a message has an impossible size");
    if (result.header.version != kVersion)
        fail(EPROTO, "the program and the daemon come from different versions of uroce");
    result.body.assign(body, size - sizeof result.header);
    return result;
}

std::vector<Fd> exchange(int socket, uint32_t op, std::span<const std::byte> request,
                         std::span<const int> descriptors, std::span<std::byte> reply) {
    Message answer;
    try {
        send_message(socket, op, request, descriptors);
        poll_briefly(socket);
        answer = receive_message(socket);
    } catch (const Error& error) {
        // A daemon that refuses a connection leaves its reason behind.
        if (error.code() != EPIPE && error.code() != ECONNRESET) throw;
        answer = receive_message(socket);
    }
    if (answer.header.code != 0) throw Error(static_cast<int>(answer.header.code), answer.body);
    if (answer.body.size() != reply.size()) fail(EPROTO, "a reply has the wrong size");
    std::memcpy(reply.data(), answer.body.data(), reply.size());
    return std::move(answer.descriptors);
}

}  // namespace uroce::abi
