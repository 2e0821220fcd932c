// The policies, driven in virtual time.
#include <vector>

#include "sched/poll_policy.hpp"
#include "sched/waits.hpp"
#include "sched/worker_policy.hpp"
#include "support/catch.hpp"

namespace uroce::sched {
namespace {

using namespace std::chrono_literals;

constexpr Time kStart = Time(1h);

// How long `back_off` stays off after a failure at `now`.
Duration fail_at(BackOff& back_off, Time now) {
    back_off.note_failure(now);
    Time until = now;
    while (back_off.is_off(until)) until += 100us;
    return until - now;
}

TEST_CASE("a back-off grows while failures follow each other, up to a limit, and then resets") {
    BackOff back_off;
    Time now = kStart;
    CHECK_FALSE(back_off.is_off(now));
    std::vector<Duration> lengths;
    for (int failures = 0; failures < 9; ++failures)
        now += lengths.emplace_back(fail_at(back_off, now));
    CHECK(lengths == std::vector<Duration>{100us, 300us, 900us, 2700us, 8100us, 24300us, 72900us,
                                           100ms, 100ms});
    CHECK(fail_at(back_off, now + 1s) == 100us);
}

// A thread that has run for `percent` of the millisecond before `now`, and has just yielded.
CoreSharing having_run(int percent, Time now) {
    CoreSharing core;
    core.note_cpu_time(now - 1ms, 5s);
    core.note_cpu_time(now, 5s + percent * 10us);
    core.note_yield(now - 1us, now);
    return core;
}

CoreSharing having_lost_a_slice(Time now) {
    CoreSharing core;
    core.note_yield(now - 3ms, now);
    return core;
}

TEST_CASE("a thread spins only while it has its core to itself, and still offers it now and then") {
    CHECK(having_run(100, kStart).spin_or_yield(kStart + 5us).kind == Action::spin);
    CHECK(having_run(100, kStart).spin_or_yield(kStart + 20us).kind == Action::yield);
    CHECK(having_run(50, kStart).spin_or_yield(kStart).kind == Action::yield);
    CHECK(CoreSharing().spin_or_yield(kStart).kind == Action::yield);
}

TEST_CASE("only a yield that costs a time slice makes a core crowded, and not for ever") {
    CHECK_FALSE(having_run(50, kStart).is_crowded(kStart));
    CHECK(having_lost_a_slice(kStart).is_crowded(kStart));
    CHECK_FALSE(having_lost_a_slice(kStart).is_crowded(kStart + 1ms));
}

TEST_CASE("every wait for another thread ends in sleeping, which a real-time waiter needs") {
    const Wait wait = GENERATE(kForWorker, kForMemoryChange, kForQueueLock, kForOtherThread);
    Action::Kind previous = Action::spin;
    for (unsigned looks = 0; looks < 100'000; ++looks) {
        const Action::Kind kind = wait.after(looks).kind;
        if (kind < previous) FAIL("it goes back to a busier wait after " << looks);
        previous = kind;
    }
    CHECK(wait.after(UINT32_MAX) == Action{Action::sleep, wait.sleep});
    CHECK(wait.sleep > 0ns);
}

TEST_CASE("helpers need two CPUs for each worker, within the affinity and the quota") {
    CHECK(has_cores_for_helpers(2, 2, 1));
    CHECK(has_cores_for_helpers(16, 16, 4));
    CHECK_FALSE(has_cores_for_helpers(1, 16, 1));
    CHECK_FALSE(has_cores_for_helpers(64, 1, 1));
    CHECK_FALSE(has_cores_for_helpers(2, 2, 2));
}

struct VirtualWorker {
    explicit VirtualWorker(bool never_yields = false) : policy(never_yields) {}

    // Turns of 20 microseconds with no break.
    void work(Duration length, size_t bytes_a_turn) {
        for (const Time end = now + length; now < end; now += 20us)
            policy.note_work(now, now + 20us, bytes_a_turn);
    }
    Action idle(Duration length, bool has_backlog = false) {
        now += length;
        return policy.when_idle(now, core, [=] { return has_backlog; });
    }

    Time now = kStart;
    CoreSharing core;
    WorkerPolicy policy;
};

constexpr size_t kBulk = 256 << 10;

TEST_CASE("an idle worker yields, then sleeps, and polls a port ever more rarely") {
    VirtualWorker worker;
    worker.work(20us, 64);
    CHECK(worker.idle(250us).kind == Action::yield);
    CHECK(worker.idle(150us) == Action{Action::sleep, 100us});
    CHECK(worker.idle(1h) == Action{Action::sleep, 1ms});
}

TEST_CASE("beside a thread that never yields, a worker spins briefly and then sleeps") {
    VirtualWorker worker;
    worker.work(20us, 64);
    worker.core = having_lost_a_slice(worker.now);
    CHECK(worker.idle(5us).kind == Action::spin);
    CHECK(worker.idle(10us).kind == Action::sleep);
}

TEST_CASE("a worker that is told to poll never gives up its core") {
    VirtualWorker worker(true);
    worker.core = having_lost_a_slice(worker.now);
    CHECK(worker.idle(50us).kind == Action::spin);
    CHECK(worker.idle(1h).kind == Action::spin);
    CHECK(worker.policy.after_call().kind == Action::spin);
    CHECK(VirtualWorker().policy.after_call().kind == Action::yield);
}

TEST_CASE("only a long run of large bursts is a stream") {
    VirtualWorker worker;
    worker.work(10ms, 4 << 10);
    CHECK_FALSE(worker.policy.is_streaming());
    for (int messages = 0; messages < 100; ++messages) {
        worker.work(100us, kBulk);
        REQUIRE_FALSE(worker.policy.may_use_helper(worker.now));
        worker.idle(50us);
    }
    worker.work(300us, kBulk);
    CHECK(worker.policy.is_streaming());
    CHECK(worker.policy.may_use_helper(worker.now));
}

TEST_CASE("a stream outlasts a wait for the peer, but not a lack of work") {
    VirtualWorker worker;
    worker.work(5ms, kBulk);
    worker.idle(100us, true);
    CHECK(worker.policy.is_streaming());

    SECTION("no more requests") { worker.idle(1us, false); }
    SECTION("only small messages") { worker.work(300us, 64); }
    SECTION("a sleep") { worker.policy.note_sleep(worker.now); }
    CHECK_FALSE(worker.policy.is_streaming());
}

TEST_CASE("programs whose streams keep breaking are seldom told to sleep") {
    VirtualWorker worker;
    int streams = 0;
    for (int windows = 0; windows < 1000; ++windows) {
        worker.work(400us, kBulk);
        streams += worker.policy.is_streaming();
        worker.idle(100us);
    }
    CHECK(streams > 0);
    CHECK(streams < 20);
}

TEST_CASE("a helper is kept while it keeps up, or is only sometimes late") {
    VirtualWorker worker;
    worker.work(1ms, kBulk);
    for (int turns = 0; turns < 1000; ++turns) {
        REQUIRE(worker.policy.may_use_helper(worker.now));
        worker.policy.note_helper_turn(worker.now, worker.now + 20us, turns % 10 == 0);
        worker.work(20us, kBulk);
    }
}

TEST_CASE("a helper that never gets its core is seldom tried") {
    VirtualWorker worker;
    int tries = 0;
    for (int turns = 0; turns < 50'000; ++turns) {
        if (worker.policy.may_use_helper(worker.now)) {
            ++tries;
            worker.policy.note_helper_turn(worker.now, worker.now + 20us, false);
        }
        worker.work(20us, kBulk);
    }
    CHECK(tries > 0);
    CHECK(tries < 1000);
}

struct VirtualThread {
    static Duration longest_gap() { return 1us; }
    bool is_real_time() const { return real_time; }
    static CpuBits cpu() { return 1; }
    static unsigned worker_count() { return 1; }
    WorkerState worker(unsigned /*index*/) const { return worker_state; }

    // Empty polls of `cqs` in turn, up to the first that the policy answers.
    std::optional<Action> poll(int most, Duration gap = 100ns, int cqs = 1) {
        for (int left = most; left > 0; --left) {
            now += gap;
            const auto action = policy.after_empty_poll(&queues[polls++ % cqs], now, core, *this);
            if (action) return action;
        }
        return std::nullopt;
    }

    Time now = kStart;
    int polls = 0;
    std::array<char, 100> queues{};
    bool real_time = false;
    WorkerState worker_state{.cpus = 2};
    CoreSharing core;
    PollPolicy policy;
};

TEST_CASE("a program gives up its core only once it is plainly waiting") {
    VirtualThread thread;
    CHECK_FALSE(thread.poll(7));
    CHECK(thread.poll(1) == Action{Action::yield});
    thread.policy.note_progress();
    CHECK_FALSE(thread.poll(7));
}

TEST_CASE("a thread that works between its polls keeps its core") {
    VirtualThread thread;
    thread.worker_state = {.cpus = 1, .streaming = true};
    CHECK_FALSE(thread.poll(100'000, 2us));
}

TEST_CASE("a thread with many CQs waits only once in each round of them") {
    const int cqs = GENERATE(2, 7, 64, 100);
    VirtualThread thread;
    REQUIRE(thread.poll(4 * cqs + 8, 100ns, cqs));
    CHECK(thread.polls > cqs);
    int waits = 0;
    for (int polls = 0; polls < 100 * cqs; ++polls) waits += thread.poll(1, 100ns, cqs).has_value();
    CHECK(waits > 90);
    CHECK(waits <= 100);
}

TEST_CASE("a waiting program sleeps for a stream only if cores are short") {
    VirtualThread thread;
    thread.core = having_run(100, thread.now);
    thread.worker_state = {.cpus = 2, .streaming = true};
    CHECK(thread.poll(8) == Action{Action::spin});

    SECTION("the helper is on its core") { thread.worker_state.cpus = 3; }
    SECTION("it shares its core") { thread.core = having_run(50, thread.now); }
    CHECK(thread.poll(1) == Action{Action::sleep, 100us});
}

TEST_CASE("a waiting program whose yields cost time slices sleeps instead") {
    VirtualThread thread;
    thread.core = having_lost_a_slice(thread.now);
    CHECK(thread.poll(8) == Action{Action::sleep, 1ns});
}

TEST_CASE("a real-time thread sleeps for a worker on its core, even if it works between polls") {
    VirtualThread thread;
    thread.real_time = true;
    CHECK_FALSE(thread.poll(1000, 10us));
    thread.worker_state.cpus = 1;
    CHECK(thread.poll(101, 10us) == Action{Action::sleep, 20us});
}

TEST_CASE("an emulated processor may take longer between polls") {
    CHECK(longest_gap_between_polls(60ns) == 1us);
    CHECK(longest_gap_between_polls(500ns) == 12us);
    CHECK(longest_gap_between_polls(1s) == 30us);
}

}  // namespace
}  // namespace uroce::sched
