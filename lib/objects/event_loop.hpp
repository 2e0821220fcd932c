// The control plane's one thread waits here.
#pragma once

#include <sys/epoll.h>

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "base/fd.hpp"
#include "base/time.hpp"
#include "sched/core_sharing.hpp"

namespace uroce::objects {

class EventLoop {
public:
    using Task = std::function<void()>;
    // Does what is due, and says when it next has something to do.
    using Ticker = std::function<Time(Time now)>;

    // Calls back while a descriptor is ready. It must end before the descriptor closes, and may
    // end inside its own callback.
    class Watch {
    public:
        Watch(EventLoop& loop, int descriptor, Task ready, uint32_t events = EPOLLIN);
        Watch(const Watch&) = delete;
        ~Watch();
        // Any thread may call this.
        void set_events(uint32_t events) const;

    private:
        EventLoop& loop_;
        int descriptor_;
        uint64_t id_;
    };

    EventLoop();

    // Tickers run after every batch of events, for as long as the loop does.
    void add_ticker(Ticker ticker) { tickers_.push_back(std::move(ticker)); }
    void after(Duration delay, Task task) { timed_.emplace(Clock::now() + delay, std::move(task)); }
    // Any thread may call these two.
    void post(Task task);
    void wake() const;

    // Until stop() is called.
    void run();
    void run_until(const std::function<bool()>& done, Time deadline);
    void stop() { stopping_ = true; }

private:
    Time run_due();
    void run_posted();
    void wait(Time deadline);

    Fd epoll_;
    Fd wake_event_;
    std::unordered_map<uint64_t, std::shared_ptr<Task>> watches_;
    uint64_t last_id_ = 0;
    std::vector<Ticker> tickers_;
    std::multimap<Time, Task> timed_;
    std::mutex posted_lock_;
    std::vector<Task> posted_;
    Time last_event_;
    sched::CoreSharing core_;
    bool stopping_ = false;
    Watch wake_watch_;
};

}  // namespace uroce::objects
