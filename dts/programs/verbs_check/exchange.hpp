// The TCP connection on which the two ends meet and keep in step.
#pragma once

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <span>
#include <vector>

#include "base/fd.hpp"
#include "options.hpp"

namespace verbs_check {

class Exchange {
public:
    explicit Exchange(const Options& options)
        : is_client_(!options.server.empty()),
          socket_(is_client_ ? dial(options) : answer(options)) {
        set_option(socket_, IPPROTO_TCP, TCP_NODELAY, 1);
        // The peer gives up on a round first, because it knows what is missing.
        set_option(socket_, SOL_SOCKET, SO_RCVTIMEO, timeval{2 * options.patience, 0});
    }

    bool is_client() const { return is_client_; }

    // Returns the peer's values once it has called this too.
    template <class T>
    std::vector<T> trade_all(const std::vector<T>& ours) {
        std::vector<T> theirs(ours.size());
        if (is_client_) send(std::as_bytes(std::span(ours)));
        receive(std::as_writable_bytes(std::span(theirs)));
        if (!is_client_) send(std::as_bytes(std::span(ours)));
        return theirs;
    }

    template <class T>
    T trade(const T& ours) {
        return trade_all(std::vector{ours}).front();
    }

    void barrier() { trade('.'); }

private:
    using Addresses = std::unique_ptr<addrinfo, verbs::Destroy<freeaddrinfo>>;

    static Addresses resolve(const char* host, const std::string& port, int family) {
        const addrinfo hints{
            .ai_flags = AI_PASSIVE, .ai_family = family, .ai_socktype = SOCK_STREAM};
        addrinfo* found = nullptr;
        if (const int error = getaddrinfo(host, port.c_str(), &hints, &found))
            fail(EINVAL, "{} port {}: {}", host ? host : "local", port, gai_strerror(error));
        return Addresses(found);
    }

    template <class T>
    static void set_option(const uroce::Fd& socket, int level, int name, const T& value) {
        uroce::check(setsockopt(socket.get(), level, name, &value, sizeof value), "set an option");
    }

    static uroce::Fd open_socket(const addrinfo& address) {
        return uroce::Fd(uroce::check(socket(address.ai_family, SOCK_STREAM, 0), "open a socket"));
    }

    static uroce::Fd dial(const Options& options) {
        const Addresses server = resolve(options.server.c_str(), options.port, AF_UNSPEC);
        uroce::Fd socket = open_socket(*server);
        uroce::check(connect(socket.get(), server->ai_addr, server->ai_addrlen),
                     "reach the server");
        return socket;
    }

    static uroce::Fd answer(const Options& options) {
        const bool has_ipv6 = !!uroce::Fd(socket(AF_INET6, SOCK_STREAM, 0));
        const Addresses any = resolve(nullptr, options.port, has_ipv6 ? AF_INET6 : AF_INET);
        const uroce::Fd listener = open_socket(*any);
        set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
        if (has_ipv6) set_option(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
        uroce::check(bind(listener.get(), any->ai_addr, any->ai_addrlen), "bind the port");
        uroce::check(listen(listener.get(), 1), "listen");
        return uroce::Fd(uroce::check(accept(listener.get(), nullptr, nullptr), "accept"));
    }

    void send(std::span<const std::byte> bytes) {
        while (!bytes.empty()) {
            const ssize_t sent = ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
            bytes = bytes.subspan(uroce::check(sent, "write to the peer"));
        }
    }

    void receive(std::span<std::byte> bytes) {
        while (!bytes.empty()) {
            const ssize_t got = recv(socket_.get(), bytes.data(), bytes.size(), 0);
            if (got < 0 && errno == EINTR) continue;
            if (got == 0) fail(ECONNRESET, "the peer has gone");
            bytes = bytes.subspan(uroce::check(got, "wait for the peer"));
        }
    }

    bool is_client_;
    uroce::Fd socket_;
};

}  // namespace verbs_check
