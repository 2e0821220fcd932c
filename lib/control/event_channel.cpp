#include "control/event_channel.hpp"

#include <sys/socket.h>

#include <vector>

#include "base/error.hpp"

namespace uroce::control {

EventChannel::EventChannel(EventLoop& loop)
    : room_(
          loop, ends_.writer.get(),
          [this] {
              const std::scoped_lock lock(lock_);
              send_backlog();
          },
          EPOLLONESHOT) {}

bool EventChannel::post(const abi::Event& event) {
    const std::scoped_lock lock(lock_);
    if (backlog_.size() == kLongestBacklog) return false;
    backlog_.push_back(event);
    if (backlog_.size() == 1) send_backlog();
    return true;
}

void EventChannel::send_backlog() {
    for (; !backlog_.empty(); backlog_.pop_front())
        if (::send(ends_.writer.get(), &backlog_.front(), sizeof(abi::Event),
                   MSG_DONTWAIT | MSG_NOSIGNAL) < 0 &&
            errno != EPIPE)
            return room_.set_events(EPOLLOUT | EPOLLONESHOT);
}

uint32_t EventChannel::withdraw(uint64_t cookie) {
    const std::scoped_lock lock(lock_);
    std::vector<abi::Event> unread;
    for (abi::Event event{}; ::recv(program_end(), &event, sizeof event, MSG_DONTWAIT) > 0;)
        unread.push_back(event);
    backlog_.insert(backlog_.begin(), unread.begin(), unread.end());
    const size_t withdrawn =
        std::erase_if(backlog_, [&](const abi::Event& event) { return event.cookie == cookie; });
    send_backlog();
    return withdrawn;
}

}  // namespace uroce::control
