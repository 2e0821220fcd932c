// What one thread may do while another, or the same one, is in the middle of something.
#include <fcntl.h>

#include <mutex>

#include "rig.hpp"

namespace guest_check {
namespace {

// Returns once the call blocks, on a thread that is never joined: on Linux it may block for good.
std::future<bool> start_blocking(const std::function<bool()>& call) {
    std::atomic<pid_t> thread = 0;
    std::packaged_task<bool()> task([&thread, call] {
        thread = ::gettid();
        return call();
    });
    std::future<bool> result = task.get_future();
    std::thread(std::move(task)).detach();
    while (thread == 0) std::this_thread::yield();
    // A short sleep on the way in is not the wait itself.
    await_thread_state(thread, 'S');
    std::this_thread::sleep_for(20ms);
    return result;
}

bool is_running(const std::future<bool>& call, std::chrono::milliseconds patience = 0ms) {
    return call.wait_for(patience) == std::future_status::timeout;
}

void verbs_inside_a_poll() {
    const Nic nic;
    // Some locks are real only once there is a second thread.
    const Background other_thread([] { std::this_thread::sleep_for(1ms); });
    ibv_cq_init_attr_ex attributes{.cqe = 16};
    ibv_cq_ex* polled = must(ibv_create_cq_ex(nic.context, &attributes), "create a CQ");
    const Cq cq(ibv_cq_ex_to_cq(polled));
    const End client(nic.pd, IBV_QPT_RC, nullptr);
    const Qp server = create_qp(nic.pd, cq.get());
    connect_pair(client.qp, server.get());
    const Buffer source(nic.pd, 1);
    Buffer first(nic.pd, 2), second(nic.pd, 3);
    for (const Buffer* inbox : {&first, &second}) {
        expect_message(server.get(), inbox->sge());
        REQUIRE(perform(client.qp, request(IBV_WR_SEND), source.sge(16)) == IBV_WC_SUCCESS);
    }

    ibv_poll_cq_attr options{};
    while (ibv_start_poll(polled, &options) == ENOENT) std::this_thread::yield();
    REQUIRE(polled->status == IBV_WC_SUCCESS && holds(first.bytes.data(), pattern(1, 16)));
    first.region.reset();
    expect_message(server.get(), second.sge());
    // mlx5 takes the CQ's lock to destroy a QP, so this one outlasts the poll.
    const Qp newcomer = create_qp(nic.pd, cq.get());
    must(ibv_req_notify_cq(cq.get(), 0), "arm a CQ");
    require_working(nic.pd);
    std::async(std::launch::async, [&] {
        const Mr region = reg_mr(nic.pd, map(kSize), kSize);
        unmap(region->addr, kSize);
        REQUIRE(succeeds(in_child([] {})));
    }).get();
    REQUIRE(succeeds(in_child([] {})));
    must(ibv_next_poll(polled), "take the next completion");
    REQUIRE(polled->status == IBV_WC_SUCCESS && holds(second.bytes.data(), pattern(1, 16)));
    ibv_end_poll(polled);
}

void channel_destroyed_under_a_waiter() {
    const Nic nic;
    const Buffer buffer(nic.pd, 1);
    const Link link(nic.pd);
    expect_message(link.server.qp, buffer.sge());
    Channel channel = create_channel(nic.context);
    Cq cq = create_cq(nic.context, 16, channel.get());
    std::future<bool> got_event = start_blocking([watched = channel.get()] {
        ibv_cq* signaled = nullptr;
        void* context = nullptr;
        return ibv_get_cq_event(watched, &signaled, &context) == 0;
    });
    must(ibv_destroy_cq(cq.release()), "destroy a CQ");
    must(ibv_destroy_comp_channel(channel.release()), "destroy a channel");
    REQUIRE(is_running(got_event, 100ms) || !got_event.get());
    REQUIRE(!has_event(nic.context));
    link.send();
    require_working(nic.pd);
}

void device_closed_under_a_waiter() {
    Context context = open_device();
    std::future<bool> got_event = start_blocking([watched = context.get()] {
        ibv_async_event event{};
        return ibv_get_async_event(watched, &event) == 0;
    });
    must(ibv_close_device(context.release()), "close the device");
    REQUIRE(is_running(got_event, 100ms) || !got_event.get());
    require_working(Nic().pd);
}

bool is_readable(int descriptor, int timeout_ms = 0) {
    pollfd watched{descriptor, POLLIN};
    return ::poll(&watched, 1, timeout_ms) == 1;
}

Cq signaled_cq(const Nic& nic, ibv_comp_channel* channel) {
    Cq cq = create_cq(nic.context, 16, channel);
    const Qp qp = create_qp(nic.pd, cq.get());
    connect(qp.get(), {query_gid(nic.context, 0), qp->qp_num});
    must(ibv_req_notify_cq(cq.get(), 0), "arm a CQ");
    REQUIRE(perform(qp.get(), request(IBV_WR_RDMA_WRITE)) == IBV_WC_SUCCESS);
    REQUIRE(is_readable(channel->fd, 60'000));
    return cq;
}

// Null if a channel that doesn't block has no event.
ibv_cq* take_cq_event(ibv_comp_channel* channel) {
    ibv_cq* cq = nullptr;
    void* context = nullptr;
    if (ibv_get_cq_event(channel, &cq, &context) != 0) {
        REQUIRE(errno == EAGAIN);
        return nullptr;
    }
    ibv_ack_cq_events(cq, 1);
    return cq;
}

// Linux drops a destroyed CQ's unread events, and leaves the others alone.
void event_outlasts_other_cqs(bool theirs_are_read) {
    constexpr size_t kOthers = 60;
    const Nic nic;
    const Channel channel = create_channel(nic.context);
    check(::fcntl(channel->fd, F_SETFL, O_NONBLOCK), "make a channel non-blocking");
    std::vector<Cq> others;
    Cq kept;
    while (others.size() < kOthers) {
        others.push_back(signaled_cq(nic, channel.get()));
        if (theirs_are_read) REQUIRE(take_cq_event(channel.get()) == others.back().get());
        if (others.size() == (theirs_are_read ? kOthers : kOthers / 2))
            kept = signaled_cq(nic, channel.get());
    }
    Background watcher([&] { REQUIRE(is_readable(channel->fd)); });
    for (Cq& other : others) must(ibv_destroy_cq(other.release()), "destroy a CQ");
    watcher.finish();
    REQUIRE(take_cq_event(channel.get()) == kept.get());
    REQUIRE(!is_readable(channel->fd) && !take_cq_event(channel.get()));
}

// The test kills the daemon once this has spoken.
void await_daemon_death(const Nic& nic) {
    say("ready");
    ibv_port_attr port{};
    while (ibv_query_port(nic.context, 1, &port) == 0) std::this_thread::sleep_for(1ms);
}

// The events of a destroyed object are never read, though no daemon is there to withdraw them.
void events_unread_at_daemon_death() {
    const Nic nic;
    const Channel channel = create_channel(nic.context);
    Cq destroyed = signaled_cq(nic, channel.get());
    const Cq kept = create_cq(nic.context, 16, channel.get());
    std::optional<Link> link(nic.pd);
    REQUIRE(perform(link->client.qp, request(IBV_WR_RDMA_WRITE, {0, 1}), Buffer(nic.pd, 1).sge()) ==
            IBV_WC_REM_ACCESS_ERR);
    REQUIRE(is_readable(nic.context->async_fd, 60'000));
    await_daemon_death(nic);

    REQUIRE(ibv_destroy_comp_channel(channel.get()) == EBUSY);
    destroyed.reset();
    link.reset();
    REQUIRE(take_cq_event(channel.get()) == kept.get());
    ibv_async_event event{};
    must(ibv_get_async_event(nic.context, &event), "get an event");
    REQUIRE(event.event_type == IBV_EVENT_DEVICE_FATAL);
}

// One thread has the CQ's last event, and will use the CQ until it acknowledges that.
void event_unacknowledged_at_daemon_death() {
    const Nic nic;
    const Channel channel = create_channel(nic.context);
    ibv_cq* cq = create_cq(nic.context, 16, channel.get()).release();
    await_daemon_death(nic);
    ibv_cq* signaled = nullptr;
    void* context = nullptr;
    must(ibv_get_cq_event(channel.get(), &signaled, &context), "get an event");
    std::future<int> destroyed = std::async(std::launch::async, ibv_destroy_cq, cq);
    REQUIRE(destroyed.wait_for(100ms) == std::future_status::timeout);
    ibv_ack_cq_events(signaled, 1);
    must(destroyed.get(), "destroy a CQ");
}

// The read stands for a thread that is in ibv_get_cq_event, and has yet to return the event.
void event_half_read_at_daemon_death() {
    const Nic nic;
    const Channel channel = create_channel(nic.context);
    ibv_cq* cq = signaled_cq(nic, channel.get()).release();
    char event[64];
    check(::read(channel->fd, event, sizeof event), "read an event");
    std::future<bool> destroyed = start_blocking([cq] { return ibv_destroy_cq(cq) == 0; });
    REQUIRE(is_running(destroyed));
    await_daemon_death(nic);
    REQUIRE(destroyed.get());
}

// GID 1 is an IPv4 address, and nobody has host number 77 in its subnet.
void verbs_during_an_arp_wait() {
    const Nic nic;
    const Link link(nic.pd);
    ibv_gid absent = query_gid(nic.context, 1);
    absent.raw[15] = 77;
    std::future<bool> resolved = start_blocking([&] {
        ibv_ah_attr address = address_of(absent, {.gid_index = 1});
        return ibv_create_ah(nic.pd, &address) != nullptr;
    });
    const Buffer buffer(nic.pd, 1);
    expect_message(link.server.qp, buffer.sge());
    link.send();
    const Cq cq = create_cq(nic.context, 16);
    const bool overtook = is_running(resolved, 10ms);
    REQUIRE(!resolved.get() && overtook);
}

// pthread_atfork passes its handlers no argument.
std::function<void()> before_fork, after_fork;

// Handlers run in an order that depends on whether they were installed before the device opened.
void with_fork_handlers(const std::function<void(const Nic&)>& body) {
    for (const bool handlers_first : {true, false}) {
        REQUIRE(succeeds(in_child([&] {
            const auto install = [] {
                const auto after = [] { after_fork(); };
                must(::pthread_atfork([] { before_fork(); }, after, after), "install handlers");
            };
            if (handlers_first) install();
            const Nic nic;
            const Buffer registered(nic.pd, 1);
            if (!handlers_first) install();
            body(nic);
            require_working(nic.pd);
        })));
    }
}

void unmap_a_region(const Nic& nic) {
    const Mr region = reg_mr(nic.pd, map(kSize), kSize);
    unmap(region->addr, kSize);
    void* volatile block = std::malloc(64 * kBlock);
    std::free(block);
}

// As a thread pool's does.
void fork_handler_joins_a_thread(const Nic& nic) {
    std::promise<void> stop;
    std::thread pool([&] {
        stop.get_future().wait();
        unmap_a_region(nic);
    });
    before_fork = [&] {
        stop.set_value();
        pool.join();
    };
    after_fork = [] {};
    REQUIRE(succeeds(in_child([] {})));
}

void fork_handler_takes_a_lock(const Nic& nic) {
    std::mutex mutex;
    before_fork = [&] { mutex.lock(); };
    after_fork = [&] { mutex.unlock(); };
    Background holder([&] {
        std::this_thread::sleep_for(10us);
        const std::lock_guard lock(mutex);
        unmap_a_region(nic);
    });
    for (int round = 0; round < 100; ++round) REQUIRE(succeeds(in_child([] {})));
    holder.finish();
}

void fork_handler_calls_verbs(const Nic& nic) {
    before_fork = after_fork = [&] {
        unmap_a_region(nic);
        require_working(Nic().pd);
    };
    REQUIRE(succeeds(in_child([] {})));
}

// The pause lets the worker fall asleep.
void torn_down_right_after_a_post() {
    const Nic nic;
    const Buffer inbox(nic.pd, 0);
    for (uint32_t round = 1; round <= 100; ++round) {
        const End server(nic.pd, IBV_QPT_RC, nullptr);
        const Cq cq = create_cq(nic.context, 1);
        Qp client = create_qp(nic.pd, cq.get());
        connect_pair(client.get(), server.qp);
        Buffer source(nic.pd, round);
        expect_message(server.qp, inbox.sge());
        std::this_thread::sleep_for(1ms);
        post(client.get(), request(IBV_WR_SEND), source.sge(512));
        round % 2 ? client.reset() : source.region.reset();
        next_success(server.cq);
        REQUIRE(holds(inbox.bytes.data(), pattern(round, 512)));
    }
}

}  // namespace

Table lifetime_cases() {
    return {
        {"verbs-inside-poll", verbs_inside_a_poll},
        {"torn-down-after-post", torn_down_right_after_a_post},
        {"channel-destroyed", channel_destroyed_under_a_waiter},
        {"device-closed", device_closed_under_a_waiter},
        {"event-outlasts-read", [] { event_outlasts_other_cqs(true); }},
        {"event-outlasts-unread", [] { event_outlasts_other_cqs(false); }},
        {"events-unread", events_unread_at_daemon_death},
        {"event-unacknowledged", event_unacknowledged_at_daemon_death},
        {"event-half-read", event_half_read_at_daemon_death},
        {"arp-wait", verbs_during_an_arp_wait},
        {"fork-handler-joins", [] { with_fork_handlers(fork_handler_joins_a_thread); }},
        {"fork-handler-locks", [] { with_fork_handlers(fork_handler_takes_a_lock); }},
        {"fork-handler-verbs", [] { with_fork_handlers(fork_handler_calls_verbs); }},
    };
}

}  // namespace guest_check
