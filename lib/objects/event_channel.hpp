// Carries completion or async events to a program. Posting never blocks, whatever the program does.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include "abi/rings.hpp"
#include "base/best_effort.hpp"
#include "base/pipe.hpp"
#include "objects/event_loop.hpp"

namespace uroce::objects {

class EventChannel {
public:
    static constexpr size_t kDescriptors = 2;

    explicit EventChannel(EventLoop& loop);

    int program_end() const { return ends_.reader.get(); }
    // Any thread may post. Past the backlog's limit an event is lost, and this returns false.
    bool post(const abi::Event& event);
    // Takes back the unread events with this cookie, and returns how many there were.
    uint32_t withdraw(uint64_t cookie);

private:
    static constexpr size_t kLongestBacklog = 1 << 20;

    bool try_send(const abi::Event& event) const;
    void send_backlog();

    Pipe ends_ = Pipe::for_messages();
    std::mutex lock_;
    std::deque<abi::Event> backlog_;
    uint32_t round_ = 0;
    EventLoop::Watch room_;
};

// One object's events on one channel.
class EventSource {
public:
    EventSource(EventChannel& channel, uint64_t cookie) : channel_(channel), cookie_(cookie) {}

    void post(uint32_t type) { posted_ += channel_.post({cookie_, type}); }
    // For the transport to raise async events with. The data path never throws.
    std::function<void(ibv_event_type)> raiser() {
        return [this](ibv_event_type event) { best_effort([&] { post(event); }); };
    }
    // Once nothing posts any more: withdraws what is unread, and returns how many were read.
    uint32_t close() { return posted_ == 0 ? 0 : posted_ - channel_.withdraw(cookie_); }

private:
    EventChannel& channel_;
    uint64_t cookie_;
    std::atomic<uint32_t> posted_ = 0;
};

}  // namespace uroce::objects
