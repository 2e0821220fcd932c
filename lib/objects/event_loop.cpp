#include "objects/event_loop.hpp"

#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "base/error.hpp"
#include "base/text.hpp"
#include "sched/thread.hpp"
#include "sched/waits.hpp"

namespace uroce::objects {
namespace {

using namespace std::chrono_literals;

// One failure must not end the service of everybody else.
template <class Function>
void guarded(const Function& function) {
    try {
        function();
    } catch (const std::exception& error) {
        complain("dpdk-uroce", error.what());
    }
}

}  // namespace

EventLoop::Watch::Watch(EventLoop& loop, int descriptor, Task ready, uint32_t events)
    : loop_(loop), descriptor_(descriptor), id_(++loop.last_id_) {
    epoll_event event{.events = events, .data = {.u64 = id_}};
    check(::epoll_ctl(loop.epoll_.get(), EPOLL_CTL_ADD, descriptor, &event), "watch a descriptor");
    loop.watches_[id_] = std::make_shared<Task>(std::move(ready));
}

EventLoop::Watch::~Watch() {
    ::epoll_ctl(loop_.epoll_.get(), EPOLL_CTL_DEL, descriptor_, nullptr);
    loop_.watches_.erase(id_);
}

void EventLoop::Watch::set_events(uint32_t events) const {
    epoll_event event{.events = events, .data = {.u64 = id_}};
    ::epoll_ctl(loop_.epoll_.get(), EPOLL_CTL_MOD, descriptor_, &event);
}

EventLoop::EventLoop()
    : epoll_(check(::epoll_create1(EPOLL_CLOEXEC), "create an epoll descriptor")),
      wake_event_(check(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an eventfd")),
      wake_watch_(*this, wake_event_.get(), [this] { run_posted(); }, EPOLLIN | EPOLLET) {}

void EventLoop::post(Task task) {
    const std::scoped_lock lock(posted_lock_);
    posted_.push_back(std::move(task));
    wake();
}

void EventLoop::wake() const { ::eventfd_write(wake_event_.get(), 1); }

void EventLoop::run_posted() {
    std::unique_lock lock(posted_lock_);
    const std::vector<Task> tasks = std::exchange(posted_, {});
    lock.unlock();
    for (const Task& task : tasks) guarded(task);
}

void EventLoop::run() {
    run_until([this] { return stopping_; }, kNever);
}

void EventLoop::run_until(const std::function<bool()>& done, Time deadline) {
    for (Time next = run_due(); !done() && Clock::now() < deadline; next = run_due())
        wait(std::min(next, deadline));
    timed_.clear();
}

Time EventLoop::run_due() {
    const Time now = Clock::now();
    while (!timed_.empty() && timed_.begin()->first <= now)
        guarded(timed_.extract(timed_.begin()).mapped());
    Time deadline = kNever;
    for (const Ticker& ticker : tickers_)
        guarded([&] { deadline = std::min(deadline, ticker(now)); });
    return timed_.empty() ? deadline : std::min(deadline, timed_.begin()->first);
}

void EventLoop::wait(Time deadline) {
    std::array<epoll_event, 64> events;
    int count = 0;
    for (Time now = Clock::now();; now = Clock::now()) {
        const bool polling = sched::polls_for_commands(now - last_event_) && now < deadline;
        const auto timeout = std::chrono::ceil<std::chrono::milliseconds>(
            std::clamp<Duration>(deadline - now, 0s, polling ? 0s : 1h));
        count = ::epoll_wait(epoll_.get(), events.data(), events.size(), timeout.count());
        if (count > 0) break;
        if (!polling) return;
        sched::perform(core_.spin_or_yield(now), core_, now);
    }

    for (const epoll_event& event : std::span(events).first(count))
        if (const auto watch = watches_.find(uint64_t{event.data.u64}); watch != watches_.end())
            guarded([task = watch->second] { (*task)(); });
    last_event_ = Clock::now();
}

}  // namespace uroce::objects
