#include "worker/worker.hpp"

#include <poll.h>
#include <rte_cycles.h>
#include <rte_lcore.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "base/error.hpp"
#include "worker/device_queue.hpp"

namespace uroce::worker {
namespace {

using namespace std::chrono_literals;

// Waking costs about ten microseconds, so a gap shorter than this is worth waiting out.
constexpr Duration kYieldingTime = 300us;
// Beside a thread that never yields, the worker spins for this long instead.
constexpr Duration kCrowdedTime = 10us;
// See Stream.
constexpr Duration kGapInStream = 30us;
constexpr size_t kFullBurst = 32 << 10;
// For ports with no descriptor to sleep on.
constexpr Duration kLongestBackOff = 1ms;

}  // namespace

uint64_t cycles_in(Duration time) {
    return static_cast<uint64_t>(std::chrono::duration<double>(time).count() * rte_get_tsc_hz());
}

Worker::Worker(unsigned index, bool never_yields)
    : index(index),
      never_yields(never_yields),
      events_(check(::epoll_create1(EPOLL_CLOEXEC), "create an epoll descriptor")),
      wake_event_(check(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an eventfd")) {
    watch(wake_event_.get());
}

// Edge-triggered, so nothing is ever read, and no program can make a read block.
void Worker::watch(int descriptor) const {
    epoll_event event{.events = EPOLLIN | EPOLLET};
    check(::epoll_ctl(events_.get(), EPOLL_CTL_ADD, descriptor, &event), "watch a descriptor");
}

void Worker::add_queue(DeviceQueue& lane) {
    queues_.push_back(&lane);
    if (!lane.queue() || lane.port().is_internal()) return;
    const int descriptor = lane.port().wake_descriptor(*lane.queue());
    must_poll_a_port_ |= descriptor < 0;
    if (descriptor >= 0) watch(descriptor);
}

void Worker::add_doorbell(abi::Doorbell& doorbell, DeviceQueue& lane, int wake_descriptor) {
    watch(wake_descriptor);
    bells_.push_back({&doorbell, &lane});
    doorbell.worker_asleep = 1;
    doorbell.worker_cpus = hinted_cpus_;
}

void Worker::remove_doorbell(abi::Doorbell& doorbell, int wake_descriptor) {
    ::epoll_ctl(events_.get(), EPOLL_CTL_DEL, wake_descriptor, nullptr);
    std::erase_if(bells_, [&](const Bell& bell) { return bell.doorbell == &doorbell; });
}

void Worker::run(bool cores_to_spare) {
    ::prctl(PR_SET_TIMERSLACK, 1000);
    become_awake();
    has_two_runners_ = cores_to_spare;
    std::jthread second;
    if (has_two_runners_)
        second = std::jthread([this] {
            // As an lcore, it gets a cache of mbufs.
            rte_thread_register();
            run_as(1);
            rte_thread_unregister();
        });
    run_as(0);
}

void Worker::run_as(unsigned runner) {
    Yielder yielder;
    for (bool may_reclaim = false; relay_.await(runner, may_reclaim);) {
        for (DeviceQueue* lane : queues_) lane->land(runner);
        lead(runner, yielder);
        const bool shipping = is_shipping(runner);
        may_reclaim = !is_shipping(Relay::other(runner));
        if (!shipping && may_reclaim) {
            awake_.clear(std::memory_order_release);
            return relay_.end();
        }
        relay_.pass_to(Relay::other(runner));
        for (DeviceQueue* lane : queues_) lane->fill(runner);
    }
}

// Takes turns until a shipment calls for the other runner, or the worker stops.
void Worker::lead(unsigned runner, Yielder& yielder) {
    for (;;) {
        const Time now = Clock::now();
        const bool stopping = stopping_.load(std::memory_order_relaxed);
        const bool called = request_.load(std::memory_order_acquire);
        if (called && !is_shipping(Relay::other(runner))) {
            serve_call();
            // The control plane may be waiting for this very core.
            if (!never_yields) std::this_thread::yield();
        }
        cpus_[runner] = this_cpu();
        if (!stream_.is_on()) cpus_[Relay::other(runner)] = 0;
        publish_hints(cpus_[0] | cpus_[1], stream_.is_on());
        const bool may_ship = has_two_runners_ && stream_.is_on() && !called && !stopping;
        const bool worked = turn(now, may_ship ? std::optional(runner) : std::nullopt);
        if (stopping || is_shipping(0) || is_shipping(1)) return;
        if (!worked) rest(now, yielder);
    }
}

bool Worker::is_shipping(unsigned runner) const {
    return has_two_runners_ && std::ranges::any_of(queues_, [&](const DeviceQueue* lane) {
               return lane->is_shipping(runner);
           });
}

void Worker::rest(Time now, Yielder& yielder) {
    const Duration idle = now - last_work_;
    const auto has_backlog = [](DeviceQueue* lane) { return lane->engine().has_backlog(); };
    if (idle > kGapInStream && stream_.has_begun() && std::ranges::none_of(queues_, has_backlog))
        stream_.note_break(now);
    if (never_yields) return;
    const bool crowded = yielder.is_crowded(now);
    if (idle > (crowded ? kCrowdedTime : kYieldingTime)) return sleep(idle);
    if (!crowded) yielder.offer_core(now);
}

void Worker::publish_hints(CpuBits cpus, bool streaming) {
    if (cpus == hinted_cpus_ && streaming == hinted_streaming_) return;
    hinted_cpus_ = cpus;
    hinted_streaming_ = streaming;
    for (const Bell& bell : bells_) {
        bell.doorbell->worker_cpus.store(cpus, std::memory_order_relaxed);
        bell.doorbell->worker_streaming.store(streaming, std::memory_order_relaxed);
    }
}

void Worker::become_awake() {
    while (awake_.test_and_set(std::memory_order_acquire)) std::this_thread::yield();
}

void Worker::stop() {
    stopping_ = true;
    wake();
}

void Worker::wake() {
    if (asleep_.exchange(false)) ::eventfd_write(wake_event_.get(), 1);
}

bool Worker::turn(Time now, std::optional<unsigned> runner) {
    for (const auto [doorbell, lane] : bells_)
        doorbell->collect([lane = lane](uint32_t qp_index) { lane->ring(qp_index); });
    bool worked = false;
    size_t bytes = 0;
    for (DeviceQueue* lane : queues_) {
        worked |= lane->turn(now, runner);
        bytes += lane->take_bytes_moved();
    }
    if (!worked) return false;
    bytes >= kFullBurst ? stream_.note_full_burst(now) : stream_.note_small_burst(now);
    last_work_ = Clock::now();
    return true;
}

void Worker::serve_call() {
    try {
        (*request_.load())();
    } catch (...) {
        failure_ = std::current_exception();
    }
    request_.store(nullptr, std::memory_order_release);
}

void Worker::call(const std::function<void()>& function) {
    request_.store(&function);
    for (unsigned tries = 0; request_.load(std::memory_order_acquire); ++tries) {
        // A sleeping worker need not wake for this.
        if (!awake_.test_and_set(std::memory_order_acquire)) {
            if (request_.load()) serve_call();
            if ((has_work() && !stand_in()) || next_deadline() < sleeps_until_) wake();
            awake_.clear(std::memory_order_release);
        } else if (tries < 1000) {
            std::this_thread::yield();
        } else {
            std::this_thread::sleep_for(50us);
        }
    }
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

// Takes the few turns that a frame from the control plane needs. Returns whether that was all.
bool Worker::stand_in() {
    bool worked = true;
    for (int turns = 0; worked && turns < 4; ++turns) worked = turn(Clock::now());
    for (DeviceQueue* lane : queues_) lane->engine().stop_watching();
    return !worked && !has_work();
}

bool Worker::has_work() const { return std::ranges::any_of(queues_, &DeviceQueue::has_work); }

Time Worker::next_deadline() const {
    Time deadline = kNever;
    for (const DeviceQueue* lane : queues_) deadline = std::min(deadline, lane->next_deadline());
    return deadline;
}

void Worker::sleep(Duration idle) {
    std::array<epoll_event, 64> stale;
    while (::epoll_wait(events_.get(), stale.data(), stale.size(), 0) == int{stale.size()}) {
    }
    for (DeviceQueue* lane : queues_) lane->engine().stop_watching();
    set_asleep(true);

    // Whatever came before the others could know that we sleep shows up in this turn.
    const Time now = Clock::now();
    if (turn(now) || stopping_) return set_asleep(false);
    stream_.note_break(now);
    publish_hints(0, false);
    for (DeviceQueue* lane : queues_) lane->engine().stop_watching();
    sleeps_until_ = next_deadline();
    // Work that waits for a full queue or an empty pool is polled, as such a port is.
    if (must_poll_a_port_ || has_work())
        sleeps_until_ = std::min(sleeps_until_, now + std::min(idle / 4, kLongestBackOff));
    const auto nanoseconds = std::max(sleeps_until_ - now, Duration()).count();
    const timespec timeout{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
    pollfd events{events_.get(), POLLIN};

    awake_.clear(std::memory_order_release);
    ::ppoll(&events, 1, &timeout, nullptr);
    become_awake();
    set_asleep(false);
}

void Worker::set_asleep(bool asleep) {
    asleep_ = asleep;
    for (const Bell& bell : bells_) bell.doorbell->worker_asleep = asleep;
    for (DeviceQueue* lane : queues_)
        if (const auto queue = lane->queue())
            asleep ? lane->port().before_sleep(*queue) : lane->port().after_sleep(*queue);
}

}  // namespace uroce::worker
