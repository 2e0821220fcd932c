#include "abi/socket.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <valgrind/memcheck.h>

#include <array>
#include <cstring>

#include "base/error.hpp"
#include "base/text.hpp"
#include "base/time.hpp"
#include "sched/waits.hpp"

namespace uroce::abi {
namespace {

class Address {
public:
    explicit Address(const std::string& path)
        : size_(offsetof(sockaddr_un, sun_path) + path.size()) {
        if (path.empty() || path.size() >= sizeof address_.sun_path)
            fail(ENAMETOOLONG, "socket path {} must have 1 to {} bytes", quote(path),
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

std::string socket_for_this_user(const std::string& path) {
    const std::string_view guest = setting(kGuestVariable);
    const bool is_guest = ::geteuid() != 0 && guest.starts_with(path + '=');
    return is_guest ? std::string(guest.substr(path.size() + 1)) : path;
}

struct alignas(cmsghdr) Ancillary {
    std::array<char, CMSG_SPACE(kMaxDescriptors * sizeof(int))> bytes{};
};

// False with errno set.
bool try_send(int socket, uint32_t code, std::span<const std::byte> body,
              std::span<const int> descriptors) {
    MessageHeader header{.code = code};
    iovec parts[] = {{&header, sizeof header}, {const_cast<std::byte*>(body.data()), body.size()}};
    msghdr message{.msg_iov = parts, .msg_iovlen = std::size(parts)};
    Ancillary ancillary;
    if (descriptors.size() > kMaxDescriptors) {
        errno = E2BIG;
        return false;
    }
    if (!descriptors.empty()) {
        message.msg_control = &ancillary;
        message.msg_controllen = CMSG_SPACE(descriptors.size_bytes());
        cmsghdr* rights = CMSG_FIRSTHDR(&message);
        rights->cmsg_len = CMSG_LEN(descriptors.size_bytes());
        rights->cmsg_level = SOL_SOCKET;
        rights->cmsg_type = SCM_RIGHTS;
        std::memcpy(CMSG_DATA(rights), descriptors.data(), descriptors.size_bytes());
    }
    // A command has padding, and attributes that its mask leaves out.
    VALGRIND_MAKE_MEM_DEFINED(body.data(), body.size());
    return TEMP_FAILURE_RETRY(::sendmsg(socket, &message, MSG_NOSIGNAL)) >= 0;
}

struct Received {
    int error = 0;
    const char* reason = nullptr;
    size_t size = 0;  // of the body
};

// The first part is a MessageHeader.
Received try_receive(int socket, std::span<iovec> parts,
                     std::array<Fd, kMaxDescriptors>& descriptors, int flags = 0) {
    Ancillary ancillary;
    msghdr message{.msg_iov = parts.data(),
                   .msg_iovlen = parts.size(),
                   .msg_control = &ancillary,
                   .msg_controllen = sizeof ancillary};
    const ssize_t size = TEMP_FAILURE_RETRY(::recvmsg(socket, &message, MSG_CMSG_CLOEXEC | flags));
    if (size < 0) return {errno, "no message could be received"};
    const cmsghdr* rights = CMSG_FIRSTHDR(&message);
    if (rights && rights->cmsg_level == SOL_SOCKET && rights->cmsg_type == SCM_RIGHTS) {
        for (size_t i = 0; CMSG_LEN(i * sizeof(int)) < rights->cmsg_len; ++i) {
            int descriptor = -1;
            std::memcpy(&descriptor, CMSG_DATA(rights) + i * sizeof(int), sizeof descriptor);
            descriptors[i] = Fd(descriptor);
        }
    }
    const auto& header = *static_cast<const MessageHeader*>(parts[0].iov_base);
    if (size == 0) return {ECONNRESET, "the other end closed the connection"};
    if (message.msg_flags & MSG_CTRUNC) return {EMFILE, "no room for the descriptors of a message"};
    // A long reason may be cut short.
    if (size < ssize_t{sizeof header} || ((message.msg_flags & MSG_TRUNC) && parts.size() == 2))
        return {EPROTO, "a message has an impossible size"};
    if (header.version != kVersion)
        return {EPROTO, "the program and the daemon come from different versions of uroce"};
    return {.size = size - sizeof header};
}

std::vector<Fd> take_open(std::span<Fd> descriptors) {
    std::vector<Fd> open;
    for (Fd& descriptor : descriptors)
        if (descriptor) open.push_back(std::move(descriptor));
    return open;
}

}  // namespace

std::string default_socket_path() {
    // A user id means something only within its user namespace.
    struct stat user_namespace{};
    check(::stat("/proc/thread-self/ns/user", &user_namespace), "find the user namespace");
    return fmt::format("@uroce/{}/{}", ::geteuid(), user_namespace.st_ino);
}

std::string socket_path_from_environment() {
    const std::string_view path = setting(kSocketVariable);
    return path.empty() ? default_socket_path() : std::string(path);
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
    const std::string action = "connect to the daemon at " + printable(path);
    Fd socket = new_socket();
    check(Address(socket_for_this_user(path)).connect(socket), action);
    const uid_t owner = peer_of(socket.get()).uid;
    if (owner != ::geteuid() && owner != 0)
        fail(EPERM, "the daemon at {} belongs to user {}", printable(path), owner);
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
    check(try_send(socket, code, body, descriptors) ? 0 : -1, "send a message");
}

Message receive_message(int socket) {
    MessageHeader header;
    char body[kMaxMessageSize];
    iovec parts[] = {{&header, sizeof header}, {body, sizeof body}};
    std::array<Fd, kMaxDescriptors> descriptors;
    const Received received = try_receive(socket, parts, descriptors);
    if (received.error) throw Error(received.error, received.reason);
    return {header, {body, received.size}, take_open(descriptors)};
}

void Exchange::ask(Route route, uint32_t op, std::span<const std::byte> request,
                   std::span<const int> descriptors) {
    const auto [socket, page, waiter] = route;
    if (page) page->expect();
    // A daemon that refuses a connection leaves its reason behind.
    if (!try_send(socket, op, request, descriptors) && errno != EPIPE && errno != ECONNRESET) {
        error_ = errno;
        own_reason_ = "the command could not be sent";
        return;
    }
    const auto is_unanswered = [&] { return error_ == EAGAIN && own_reason_; };
    const Time start = Clock::now();
    if (page) {
        while (page->is_expected() && sched::polls_for_reply(Clock::now() - start)) {
        }
        if (page->take(reply_)) return;
    }
    do receive(socket, MSG_DONTWAIT);
    while (is_unanswered() && sched::polls_for_reply(Clock::now() - start));
    if (is_unanswered()) {
        if (waiter) waiter->before_blocking();
        receive(socket);
    }
    // A program may make a context's cmd_fd non-blocking, which Linux ignores.
    while (is_unanswered() && (::fcntl(socket, F_GETFL) & O_NONBLOCK)) {
        pollfd status{socket, POLLIN};
        ::poll(&status, 1, -1);
        receive(socket);
    }
    if (error_ == ECONNRESET && own_reason_) receive(socket);
}

void Exchange::await_if_deferred() {
    while (error_ == EINPROGRESS && descriptors_[0]) {
        const Fd socket = std::move(descriptors_[0]);
        receive(socket.get());
    }
}

void Exchange::receive(int socket, int flags) {
    MessageHeader header;
    iovec parts[] = {{&header, sizeof header},
                     {reply_.data(), reply_.size()},
                     {overflow_.data(), overflow_.size()}};
    Received received = try_receive(socket, parts, descriptors_, flags);
    if (!received.error && header.code == 0 && received.size != reply_.size())
        received = {EPROTO, "a reply has the wrong size"};
    error_ = received.error ? received.error : static_cast<int>(header.code);
    own_reason_ = received.reason;
    size_ = received.size;
}

std::vector<Fd> Exchange::take() {
    if (error_ == 0) return take_open(descriptors_);
    if (own_reason_) throw Error(error_, own_reason_);
    std::string reason(reinterpret_cast<const char*>(reply_.data()),
                       std::min(size_, reply_.size()));
    throw Error(error_, reason.append(overflow_.data(), size_ - reason.size()));
}

std::vector<Fd> exchange(Route route, uint32_t op, std::span<const std::byte> request,
                         std::span<const int> descriptors, std::span<std::byte> reply) {
    Exchange exchange(reply);
    exchange.ask(route, op, request, descriptors);
    exchange.await_if_deferred();
    return exchange.take();
}

}  // namespace uroce::abi
