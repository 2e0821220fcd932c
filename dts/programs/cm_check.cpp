// cm-check CASE: checks that an event channel behaves as the kernel's rdma_cm node does.
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma_abi.h>
#include <sys/time.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <thread>
#include <vector>

#include "cases.hpp"
#include "cm_calls.hpp"

namespace {

using namespace cases;
using namespace rdmacm;

// The errno value of a call that should fail.
int error_of(ssize_t result) { return result < 0 ? errno : 0; }

bool is_readable(const Channel& channel, int timeout_ms = 0) {
    pollfd watched{channel->fd, POLLIN};
    return ::poll(&watched, 1, timeout_ms) == 1;
}

int error_of_waiting(rdma_event_channel* channel) {
    rdma_cm_event* event = nullptr;
    return error_of(rdma_get_cm_event(channel, &event));
}

Id connect(rdma_event_channel* channel, in_port_t port) {
    Id id = find_route(channel, port);
    create_qp(id.get());
    must(rdma_connect(id.get(), nullptr), "connect");
    expect(channel, RDMA_CM_EVENT_ESTABLISHED);
    return id;
}

void accept(rdma_cm_id* id) {
    create_qp(id);
    must(rdma_accept(id, nullptr), "accept");
    expect(id->channel, RDMA_CM_EVENT_ESTABLISHED);
}

void readable_exactly_while_events_wait() {
    const Channel channel = create_channel();
    ::fcntl(channel->fd, F_SETFL, O_NONBLOCK);
    REQUIRE(!is_readable(channel) && error_of_waiting(channel.get()) == EAGAIN);
    const Id first = resolve(channel.get(), 1);
    const Id second = resolve(channel.get(), 1);
    Id third = resolve(channel.get(), 1);
    for (const Id* id : {&first, &second}) {
        REQUIRE(is_readable(channel));
        REQUIRE(expect(channel.get(), RDMA_CM_EVENT_ADDR_RESOLVED) == id->get());
    }
    REQUIRE(is_readable(channel));
    third.reset();
    REQUIRE(!is_readable(channel) && error_of_waiting(channel.get()) == EAGAIN);
}

void migration_moves_events() {
    const Channel from = create_channel();
    const Channel to = create_channel();
    const Id id = resolve(from.get(), 1);
    must(rdma_migrate_id(id.get(), to.get()), "migrate");
    REQUIRE(!is_readable(from) && is_readable(to));
    expect(to.get(), RDMA_CM_EVENT_ADDR_RESOLVED);
}

void ids_last_until_the_last_descriptor() {
    const Channel channel = create_channel();
    rdma_cm_id* listener = listen(channel.get()).release();
    sockaddr* address = rdma_get_local_addr(listener);
    const Channel other = create_channel();
    const Id rival = create_id(other.get());

    ::close(std::exchange(channel->fd, ::dup(channel->fd)));
    REQUIRE(error_of(rdma_bind_addr(rival.get(), address)) == EADDRNOTAVAIL);
    create_id(channel.get());
    ::close(std::exchange(channel->fd, -1));
    must(rdma_bind_addr(rival.get(), address), "bind once the channel is closed");
}

void survives_closed_descriptors() {
    const Channel channel = create_channel();
    const int unrelated = ::open("/dev/null", O_RDONLY);
    for (int fd = 3; fd < unrelated; ++fd) {
        sockaddr peer{};
        socklen_t size = sizeof peer;
        if (::getpeername(fd, &peer, &size) == 0) ::dup2(unrelated, fd);
    }
    listen(channel.get());
}

void children_share_a_listener() {
    constexpr int kChildren = 3;
    const Channel server = create_channel();
    const Id listener = listen(server.get());
    std::vector<pid_t> children;
    children.reserve(kChildren);
    for (int i = 0; i < kChildren; ++i) {
        children.push_back(in_child([&] {
            const Id id(expect(server.get(), RDMA_CM_EVENT_CONNECT_REQUEST));
            must(rdma_migrate_id(id.get(), create_channel().release()), "migrate");
            accept(id.get());
        }));
    }
    for (int i = 0; i < kChildren; ++i) {
        const Channel client = create_channel();
        const Id id = connect(client.get(), rdma_get_src_port(listener.get()));
        expect(client.get(), RDMA_CM_EVENT_DISCONNECTED);
    }
    for (const pid_t child : children) REQUIRE(succeeds(child));
}

void killed_peer_disconnects() {
    const Channel server = create_channel();
    const Id listener = listen(server.get());
    const pid_t child = in_child([&] {
        const Id id = connect(create_channel().release(), rdma_get_src_port(listener.get()));
        ::pause();
    });
    const Id id(expect(server.get(), RDMA_CM_EVENT_CONNECT_REQUEST));
    accept(id.get());
    ::kill(child, SIGKILL);
    expect(server.get(), RDMA_CM_EVENT_DISCONNECTED);
}

void waiting_thread_is_cancelled() {
    const Channel channel = create_channel();
    const auto wait = [](void* waited) -> void* {
        error_of_waiting(static_cast<rdma_event_channel*>(waited));
        return nullptr;
    };
    pthread_t thread{};
    must(::pthread_create(&thread, nullptr, wait, channel.get()), "start a thread");
    ::usleep(20000);
    void* result = nullptr;
    ::pthread_cancel(thread);
    ::pthread_join(thread, &result);
    REQUIRE(result == PTHREAD_CANCELED);
    find_route(channel.get(), 1);
}

void signals_interrupt_or_restart() {
    static std::atomic<int> alarms;
    const Channel channel = create_channel();
    struct sigaction action{};
    action.sa_handler = [](int) { ++alarms; };
    ::sigaction(SIGALRM, &action, nullptr);
    const itimerval often{{0, 2000}, {0, 2000}};
    ::setitimer(ITIMER_REAL, &often, nullptr);
    REQUIRE(error_of_waiting(channel.get()) == EINTR);

    action.sa_flags = SA_RESTART;
    ::sigaction(SIGALRM, &action, nullptr);
    Id id;
    const std::jthread later([&] {
        for (const int until = alarms + 10; alarms < until;) ::usleep(1000);
        id = resolve(channel.get(), 1);
    });
    expect(channel.get(), RDMA_CM_EVENT_ADDR_RESOLVED);
}

void threads_keep_their_replies() {
    std::vector<std::jthread> threads(4);
    for (std::jthread& thread : threads) {
        thread = std::jthread([] {
            const Channel channel = create_channel();
            for (in_port_t port = 1; port < 100; ++port)
                REQUIRE(rdma_get_dst_port(find_route(channel.get(), port).get()) == port);
        });
    }
}

void bad_commands_fail() {
    const Channel channel = create_channel();
    ucma_abi_destroy_id_resp response{};
    const ucma_abi_destroy_id good{UCMA_CMD_DESTROY_ID, 16, sizeof response,
                                   reinterpret_cast<uintptr_t>(&response), 12345};
    const auto error_with = [&](auto change, size_t size = sizeof good) {
        ucma_abi_destroy_id command = good;
        change(command);
        return error_of(::write(channel->fd, &command, size));
    };
    REQUIRE(error_with([](auto&) {}) == ENOENT);
    REQUIRE(error_with([](auto&) {}, 4) == EINVAL);
    REQUIRE(error_with([](auto& command) { command.in = 200; }) == EINVAL);
    REQUIRE(error_with([](auto& command) { command.in = 8; }) == EINVAL);
    REQUIRE(error_with([](auto& command) { command.out = 0; }) == ENOSPC);
    REQUIRE(error_with([](auto& command) { command.response = 0; }) == EFAULT);
    REQUIRE(error_with([](auto& command) { command.cmd = 99; }) == ENOSYS);

    int ends[2];
    must(::pipe(ends), "make a pipe");
    REQUIRE(error_of(::write(ends[0], &good, sizeof good)) == EBADF);
    const Id id = create_id(channel.get());
    REQUIRE(error_of(rdma_resolve_route(find_route(channel.get(), 1).get(), 1)) == EINVAL);
    REQUIRE(error_of(rdma_reject(id.get(), nullptr, 0)) == EINVAL);
    id->channel = new rdma_event_channel{ends[0]};
    REQUIRE(error_of(rdma_migrate_id(id.get(), channel.get())) == EINVAL);
    delete std::exchange(id->channel, channel.get());
}

// The test ends the daemon once this has spoken.
void calls_fail_without_the_daemon() {
    const Channel channel = create_channel();
    const Id id = create_id(channel.get());
    say("waiting");
    REQUIRE(error_of_waiting(channel.get()) == ENODEV);
    REQUIRE(error_of(rdma_listen(id.get(), 1)) == ENODEV);
    REQUIRE(rdma_create_event_channel() == nullptr);
}

const Table kCases{
    {"readable", readable_exactly_while_events_wait},
    {"migrate", migration_moves_events},
    {"dup", ids_last_until_the_last_descriptor},
    {"closed-descriptors", survives_closed_descriptors},
    {"fork", children_share_a_listener},
    {"killed-peer", killed_peer_disconnects},
    {"cancel", waiting_thread_is_cancelled},
    {"signals", signals_interrupt_or_restart},
    {"threads", threads_keep_their_replies},
    {"bad-commands", bad_commands_fail},
    {"daemon-ends", calls_fail_without_the_daemon},
};

}  // namespace

int main(int argc, char** argv) { return run(kCases, argc, argv); }
