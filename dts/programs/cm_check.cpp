// cm-check CASE: checks that an event channel behaves as the kernel's rdma_cm node does.
#include <fcntl.h>
#include <ifaddrs.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma_abi.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/time.h>

#include <atomic>
#include <csetjmp>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <fstream>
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
    for (int fd = 3; fd < 1024; ++fd) {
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

// A thread that is inside rdma_get_cm_event once this is made.
class Waiter {
public:
    explicit Waiter(rdma_event_channel channel) : channel_(channel) {
        must(::pthread_create(&thread_, nullptr, wait, this), "start a thread");
        while (!is_blocked()) ::usleep(1000);
    }
    bool is_blocked() const {
        long call = -1;
        std::ifstream(fmt::format("/proc/self/task/{}/syscall", id_.load())) >> call;
        return call == SYS_futex || (call == SYS_read && is_asleep());
    }
    // Returns the event's type, or -1 if there was none.
    int join() {
        ::pthread_join(thread_, nullptr);
        return type_;
    }
    int cancel() {
        ::pthread_cancel(thread_);
        return join();
    }

private:
    bool is_asleep() const {
        std::string word;
        std::ifstream(fmt::format("/proc/self/task/{}/stat", id_.load())) >> word >> word >> word;
        return word == "S";
    }
    static void* wait(void* waiter) {
        auto& self = *static_cast<Waiter*>(waiter);
        self.id_ = ::gettid();
        rdma_cm_event* event = nullptr;
        must(rdma_get_cm_event(&self.channel_, &event), "wait");
        self.type_ = event->event;
        rdma_ack_cm_event(event);
        return nullptr;
    }

    rdma_event_channel channel_;
    pthread_t thread_{};
    std::atomic<pid_t> id_ = 0;
    int type_ = -1;
};

// Puts a pipe that holds one byte at these numbers, and returns it.
int reuse_numbers(int first, int last) {
    int ends[2];
    must(::pipe(ends), "make a pipe");
    REQUIRE(::write(ends[1], "x", 1) == 1);
    for (int fd = first; fd <= last; ++fd) ::dup2(ends[0], fd);
    return ends[0];
}

int bytes_in(int pipe) {
    int bytes = -1;
    ::ioctl(pipe, FIONREAD, &bytes);
    return bytes;
}

Id send_request(rdma_event_channel* channel, in_port_t port) {
    Id id = find_route(channel, port);
    rdma_conn_param parameters{.qp_num = 100};
    must(rdma_connect(id.get(), &parameters), "connect");
    return id;
}

void wait_outlasts_the_descriptor() {
    const Channel client = create_channel();
    rdma_event_channel* server = create_channel().release();
    const in_port_t port = rdma_get_src_port(listen(server).release());
    const int number = server->fd;
    const int kept = ::dup(number);
    Waiter waiter(*server);
    const int pipe = reuse_numbers(number, number);
    server->fd = kept;
    const Id id = resolve(server, port);
    REQUIRE(waiter.join() == RDMA_CM_EVENT_ADDR_RESOLVED);
    REQUIRE(bytes_in(pipe) == 1);

    // Every descriptor that the thread could have goes. It stays, and touches none.
    Waiter stranded({::dup2(kept, 100)});
    const int other_pipe = reuse_numbers(100, 400);
    const Id request = send_request(client.get(), port);
    expect(server, RDMA_CM_EVENT_CONNECT_REQUEST);
    REQUIRE(stranded.cancel() == -1);
    for (int fd = 100; fd <= 400; ++fd) REQUIRE(bytes_in(fd) == 1);
    REQUIRE(bytes_in(other_pipe) == 1);
}

// What rping does as it ends: the event goes to the thread, or the thread waits on.
void channel_is_destroyed_as_an_event_comes() {
    for (int round = 0; round < 100; ++round) {
        Channel channel = create_channel();
        Waiter waiter(*channel);
        const int number = channel->fd;
        resolve(channel.get(), 1);
        channel.reset();
        const int pipe = reuse_numbers(number, number);
        waiter.cancel();
        REQUIRE(bytes_in(pipe) == 1);
        ::close(pipe);
    }
}

void child_does_not_inherit_a_wait() {
    Channel channel = create_channel();
    sockaddr address = *rdma_get_local_addr(listen(channel.get()).release());
    Waiter waiter(*channel);
    const pid_t child = in_child([&] {
        channel.reset();
        ::raise(SIGSTOP);
    });
    ::waitpid(child, nullptr, WUNTRACED);
    waiter.cancel();
    channel = create_channel();
    const int error = error_of(rdma_bind_addr(create_id(channel.get()).get(), &address));
    ::kill(child, SIGKILL);
    REQUIRE(error == 0);
}

void stays_readable_while_another_thread_reads() {
    constexpr int kEvents = 300;
    const Channel channel = create_channel();
    std::vector<Id> ids(kEvents);
    for (Id& id : ids) id = resolve(channel.get(), 1);
    std::atomic<bool> done = false;
    const std::jthread reader([&] {
        for (int i = 1; i < kEvents; ++i) expect(channel.get(), RDMA_CM_EVENT_ADDR_RESOLVED);
        done = true;
    });
    while (!done) REQUIRE(is_readable(channel));
}

void each_event_is_an_edge() {
    const Channel channel = create_channel();
    const int epoll = ::epoll_create1(0);
    epoll_event watch{EPOLLIN | EPOLLET};
    must(::epoll_ctl(epoll, EPOLL_CTL_ADD, channel->fd, &watch), "watch the channel");
    std::vector<Id> ids(3);
    for (Id& id : ids) {
        id = resolve(channel.get(), 1);
        REQUIRE(::epoll_wait(epoll, &watch, 1, 0) == 1);
    }
}

int set_tos(rdma_cm_id* id) {
    uint8_t tos = 8;
    return rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, sizeof tos);
}

void signal_handler_gives_commands() {
    static std::atomic<int> handled;
    static rdma_cm_id* const id = create_id(create_channel().release()).release();
    std::signal(SIGALRM, [](int) { handled += set_tos(id) == 0; });
    while (handled < 100) {
        ::ualarm(100, 0);
        for (const int before = handled; handled == before;) must(set_tos(id), "set the TOS");
    }
}

void jumps_out_of_waits_pile_up_no_descriptors() {
    static sigjmp_buf timeout;
    const Channel channel = create_channel();
    std::signal(SIGALRM, [](int) { ::siglongjmp(timeout, 1); });
    const auto descriptors_after_a_jump = [&] {
        if (sigsetjmp(timeout, 1) == 0) {
            ::ualarm(20'000, 0);
            error_of_waiting(channel.get());
        }
        return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
    };
    const auto at_first = descriptors_after_a_jump();
    for (int i = 0; i < 8; ++i) REQUIRE(descriptors_after_a_jump() <= at_first + 2);
}

rdma_cm_id* id_for_fork_handlers = nullptr;

void give_command_in_fork_handler() {
    if (id_for_fork_handlers && set_tos(id_for_fork_handlers) != 0) std::abort();
}

// This runs before any library's constructor, so in a child the handler comes before theirs.
[[gnu::used, gnu::section(".preinit_array")]] void (*const kAddForkHandlers)() = [] {
    ::pthread_atfork(give_command_in_fork_handler, give_command_in_fork_handler,
                     give_command_in_fork_handler);
};

void fork_handlers_give_commands() {
    const Channel channel = create_channel();
    const Id id = create_id(channel.get());
    id_for_fork_handlers = id.get();
    const std::jthread busy([&](const std::stop_token& stop) {
        while (!stop.stop_requested()) must(set_tos(id.get()), "set the TOS");
    });
    for (int i = 0; i < 30; ++i)
        REQUIRE(succeeds(in_child([&] { must(set_tos(id.get()), "set the TOS"); })));
}

void connect_to_self() {
    const Channel server = create_channel();
    const Channel client = create_channel();
    const Id listener = listen(server.get());
    const Id active = send_request(client.get(), rdma_get_src_port(listener.get()));
    const Id passive(expect(server.get(), RDMA_CM_EVENT_CONNECT_REQUEST));
    REQUIRE(error_of(rdma_listen(passive.get(), 1)) == EINVAL);
    must(rdma_reject(passive.get(), nullptr, 0), "reject");
    expect(client.get(), RDMA_CM_EVENT_REJECTED);
}

void works_on_a_small_stack() {
    pthread_attr_t small;
    ::pthread_attr_init(&small);
    must(::pthread_attr_setstacksize(&small, std::max<long>(16 << 10, PTHREAD_STACK_MIN)),
         "choose a stack");
    ::pthread_attr_setguardsize(&small, 1 << 20);
    const auto work = [](void*) -> void* {
        connect_to_self();
        ifaddrs* list = nullptr;
        must(::getifaddrs(&list), "list the addresses");
        must(::access("/sys/class/infiniband/uroce0", F_OK), "find the device");
        return nullptr;
    };
    pthread_t thread{};
    must(::pthread_create(&thread, &small, work, nullptr), "start a thread");
    ::pthread_join(thread, nullptr);
}

void works_after_the_main_thread() {
    // Opening a device is for the verbs suites to test.
    rdma_get_devices(nullptr);
    std::thread([main_thread = ::pthread_self()] {
        ::pthread_join(main_thread, nullptr);
        connect_to_self();
        ::_exit(0);
    }).detach();
    ::pthread_exit(nullptr);
}

void works_after_closefrom() {
    create_channel();
    ::closefrom(0);
    // The link to the daemon is made anew, and must not pass for a standard stream.
    const Channel channel = create_channel();
    REQUIRE(channel->fd == 0 && ::dup(0) == 1 && ::dup(0) == 2);
    connect_to_self();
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
    REQUIRE(error_with([](auto& command) { command.cmd = 99; }) == EINVAL);
    REQUIRE(error_with([](auto& command) { command.cmd = UCMA_CMD_GET_OPTION; }) == ENOSYS);

    int ends[2];
    must(::pipe(ends), "make a pipe");
    REQUIRE(error_of(::write(ends[0], &good, sizeof good)) == EBADF);
    const Id id = create_id(channel.get());
    REQUIRE(error_of(rdma_resolve_route(find_route(channel.get(), 1).get(), 1)) == EINVAL);
    REQUIRE(error_of(rdma_reject(id.get(), nullptr, 0)) == EINVAL);
    id->channel = new rdma_event_channel{ends[0]};
    REQUIRE(error_of(rdma_migrate_id(id.get(), channel.get())) == EINVAL);
    ::close(ends[0]);
    REQUIRE(error_of(rdma_migrate_id(id.get(), channel.get())) == ENOENT);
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

// A busy machine may hold this thread up for longer than the request waits, so it has many tries.
void request_waits_for_a_late_listener(rdma_port_space space) {
    for (uint16_t port = 20000; port < 20050; ++port) {
        const Channel client = create_channel(), server = create_channel();
        const Id active = find_route(client.get(), htons(port), "127.0.0.1", space);
        if (space == RDMA_PS_TCP) create_qp(active.get());
        must(rdma_connect(active.get(), nullptr), "connect");
        ::usleep(5000);
        const Id listener = listen(server.get(), htons(port), space);
        pollfd ends[] = {{server->fd, POLLIN}, {client->fd, POLLIN}};
        ::poll(ends, std::size(ends), -1);
        if (ends[0].revents) return destroy_id(expect(server.get(), RDMA_CM_EVENT_CONNECT_REQUEST));
    }
    uroce::fail(ECONNREFUSED, "every request was rejected");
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
    {"closed-while-waiting", wait_outlasts_the_descriptor},
    {"destroyed-while-waking", channel_is_destroyed_as_an_event_comes},
    {"fork-while-waiting", child_does_not_inherit_a_wait},
    {"no-flicker", stays_readable_while_another_thread_reads},
    {"edges", each_event_is_an_edge},
    {"signal-handler", signal_handler_gives_commands},
    {"jumps", jumps_out_of_waits_pile_up_no_descriptors},
    {"fork-handlers", fork_handlers_give_commands},
    {"small-stack", works_on_a_small_stack},
    {"main-exits", works_after_the_main_thread},
    {"closefrom", works_after_closefrom},
    {"late-listener", [] { request_waits_for_a_late_listener(RDMA_PS_TCP); }},
    {"late-ud-listener", [] { request_waits_for_a_late_listener(RDMA_PS_UDP); }},
    {"bad-commands", bad_commands_fail},
    {"daemon-ends", calls_fail_without_the_daemon},
};

}  // namespace

int main(int argc, char** argv) { return run(kCases, argc, argv); }
