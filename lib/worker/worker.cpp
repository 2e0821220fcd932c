#include "worker/worker.hpp"

#include <poll.h>
#include <rte_cycles.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>

#include <algorithm>
#include <utility>

#include "base/error.hpp"
#include "base/fence.hpp"
#include "sched/thread.hpp"
#include "sched/waits.hpp"
#include "worker/device_queue.hpp"

namespace uroce::worker {

uint64_t cycles_in(Duration time) {
    return static_cast<uint64_t>(std::chrono::duration<double>(time).count() * rte_get_tsc_hz());
}

Worker::Worker(unsigned index, bool never_yields)
    : index(index),
      never_yields(never_yields),
      events_(check(::epoll_create1(EPOLL_CLOEXEC), "create an epoll descriptor")),
      wake_event_(check(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an eventfd")),
      policy_(never_yields) {
    watch(wake_event_.get());
}

// Edge-triggered, so nothing is ever read, and no program can make a read block.
void Worker::watch(int descriptor) const {
    epoll_event event{.events = EPOLLIN | EPOLLET};
    check(::epoll_ctl(events_.get(), EPOLL_CTL_ADD, descriptor, &event), "watch a descriptor");
}

void Worker::add_queue(DeviceQueue& queue) {
    queues_.push_back(&queue);
    if (!queue.port_queue() || queue.port().is_internal()) return;
    const int descriptor = queue.port().wake_descriptor(*queue.port_queue());
    must_poll_a_port_ |= descriptor < 0;
    if (descriptor >= 0) watch(descriptor);
}

void Worker::add_doorbell(abi::Doorbell& doorbell, DeviceQueue& queue, int wake_descriptor) {
    watch(wake_descriptor);
    bells_.push_back({&doorbell, &queue});
    doorbell.worker_asleep = 1;
}

void Worker::remove_doorbell(abi::Doorbell& doorbell, int wake_descriptor) {
    ::epoll_ctl(events_.get(), EPOLL_CTL_DEL, wake_descriptor, nullptr);
    std::erase_if(bells_, [&](const Bell& bell) { return bell.doorbell == &doorbell; });
}

void Worker::run(bool with_helper) {
    ::prctl(PR_SET_TIMERSLACK, 1000);
    become_awake();
    is_running_ = true;
    if (with_helper) helper_.emplace();
    const auto has_backlog = [this] {
        return std::ranges::any_of(queues_,
                                   [](auto* queue) { return queue->engine().has_backlog(); });
    };

    sched::CoreSharing core;
    for (bool stopping = false; !stopping;) {
        stopping = stopping_.load(std::memory_order_relaxed);
        const bool is_called = request_.load(std::memory_order_acquire);
        const Time now = Clock::now();
        const bool helps = helper_ && policy_.may_use_helper(now);
        publish_hints(sched::this_cpu() | (helps ? helper_->cpu() : 0));
        const bool worked = turn(now);
        if (is_called) {
            serve_call();
            sched::perform(policy_.after_call());
        }
        if (worked || is_called || stopping) continue;

        const sched::Action action = policy_.when_idle(now, core, has_backlog);
        action.kind == sched::Action::sleep ? sleep(action.time)
                                            : sched::perform(action, core, now);
    }
    helper_.reset();
    is_running_ = false;
    awake_.clear(std::memory_order_release);
}

// Stores only on a change, since every polling thread reads this cache line.
void Worker::publish_hints(sched::CpuBits cpus) {
    const auto update = [](auto& hint, auto value) {
        if (hint.load(std::memory_order_relaxed) != value)
            hint.store(value, std::memory_order_relaxed);
    };
    update(hints_->cpus, cpus);
    update(hints_->streaming, uint32_t{policy_.is_streaming()});
}

void Worker::become_awake() {
    for (unsigned looks = 0; awake_.test_and_set(std::memory_order_acquire); ++looks)
        sched::perform(sched::kForWorker.after(looks));
}

void Worker::stop() {
    stopping_ = true;
    wake();
}

// This fence pairs with the one in set_asleep: either we see that the worker sleeps, or its last
// turn sees what we put in its ring.
void Worker::wake() {
    full_fence();
    if (asleep_.exchange(false)) ::eventfd_write(wake_event_.get(), 1);
}

void Worker::serve_call() {
    try {
        (*request_.load())();
    } catch (...) {
        failure_ = std::current_exception();
    }
    request_.store(nullptr, std::memory_order_release);
}

// On the caller's thread, which is quicker than waking the worker. A rung doorbell wakes it anyway.
bool Worker::serve_call_for_sleeper() {
    if (awake_.test_and_set(std::memory_order_acquire)) return false;
    const bool needs_turn = is_running_ && std::ranges::any_of(bells_, [](const Bell& bell) {
                                return bell.doorbell->is_rung();
                            });
    if (!needs_turn && request_.load()) serve_call();
    if (needs_turn || has_work() || next_deadline() < sleeps_until_) wake();
    awake_.clear(std::memory_order_release);
    return !needs_turn;
}

void Worker::call(const std::function<void()>& function) {
    request_.store(&function);
    for (unsigned tries = 0; request_.load(std::memory_order_acquire); ++tries) {
        if (!serve_call_for_sleeper()) sched::perform(sched::kForWorker.after(tries));
    }
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

bool Worker::has_work() const { return std::ranges::any_of(queues_, &DeviceQueue::has_work); }

Time Worker::next_deadline() const {
    Time deadline = kNever;
    for (const DeviceQueue* queue : queues_) deadline = std::min(deadline, queue->next_deadline());
    return deadline;
}

void Worker::sleep(Duration poll_interval) {
    std::array<epoll_event, 64> stale;
    while (::epoll_wait(events_.get(), stale.data(), stale.size(), 0) == int{stale.size()}) {
    }
    for (DeviceQueue* queue : queues_) queue->engine().request_doorbells();
    set_asleep(true);

    // Whatever came before the others could know that we sleep shows up in this turn.
    const Time now = Clock::now();
    if (turn(now) || stopping_) return set_asleep(false);
    policy_.note_sleep(now);
    publish_hints(0);
    for (DeviceQueue* queue : queues_) queue->engine().request_doorbells();
    sleeps_until_ = next_deadline();
    // Work that waits for a full queue or an empty pool is polled, as is a port that gives
    // no wake-up.
    if (must_poll_a_port_ || has_work())
        sleeps_until_ = std::min(sleeps_until_, now + poll_interval);
    const timespec timeout = sched::to_timespec(std::max(sleeps_until_ - now, Duration()));
    pollfd events{events_.get(), POLLIN};

    awake_.clear(std::memory_order_release);
    ::ppoll(&events, 1, &timeout, nullptr);
    become_awake();
    set_asleep(false);
}

void Worker::set_asleep(bool asleep) {
    asleep_ = asleep;
    for (const Bell& bell : bells_) bell.doorbell->worker_asleep = asleep;
    full_fence();
    for (DeviceQueue* queue : queues_)
        if (const auto number = queue->port_queue())
            asleep ? queue->port().before_sleep(*number) : queue->port().after_sleep(*number);
}

}  // namespace uroce::worker
