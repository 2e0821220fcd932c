#include "objects/event_channel.hpp"

#include <sys/ioctl.h>
#include <sys/socket.h>

#include "base/error.hpp"

namespace uroce::objects {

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
    // Send directly if possible. That allocates nothing, so it works when memory has run out.
    if (backlog_.empty() && try_send(event)) return true;
    backlog_.push_back(event);
    if (backlog_.size() == 1) send_backlog();
    return true;
}

bool EventChannel::try_send(const abi::Event& event) const {
    return ::send(ends_.writer.get(), &event, sizeof event, MSG_DONTWAIT | MSG_NOSIGNAL) >= 0 ||
           errno == EPIPE;
}

void EventChannel::send_backlog() {
    for (; !backlog_.empty(); backlog_.pop_front())
        if (!try_send(backlog_.front())) return room_.set_events(EPOLLOUT | EPOLLONESHOT);
}

// Reads each unread event from the socket, and sends it again unless it is withdrawn. It takes one
// at a time, so that the socket never looks empty while another object's event waits. `round` marks
// those that have been seen.
uint32_t EventChannel::withdraw(uint64_t cookie) {
    const std::scoped_lock lock(lock_);
    const auto is_withdrawn = [&](const abi::Event& event) { return event.cookie == cookie; };
    size_t withdrawn = std::erase_if(backlog_, is_withdrawn);
    ++round_;
    const auto receive = [&](abi::Event& event, int flags) {
        return ::recv(program_end(), &event, sizeof event, MSG_DONTWAIT | flags) == sizeof event;
    };
    for (abi::Event event{}; receive(event, MSG_PEEK) && event.round != round_;) {
        int bytes = 0;
        ::ioctl(program_end(), FIONREAD, &bytes);
        if ((bytes <= int{sizeof event} && !is_withdrawn(event)) || !receive(event, 0)) break;
        event.round = round_;
        if (is_withdrawn(event)) {
            ++withdrawn;
        } else if (!try_send(event)) {
            backlog_.push_front(event);
        }
    }
    send_backlog();
    return withdrawn;
}

}  // namespace uroce::objects
