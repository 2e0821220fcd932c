// A shorter way back for the replies of one connection. A message through a socket takes several
// microseconds between two cores, and most commands take less than that to carry out.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <span>

namespace uroce::abi {

// Every reply comes exactly one way: here if `offer` takes it, and otherwise on the socket. The
// daemon reads only the state, so a program that damages the page harms only itself.
class ReplyPage {
public:
    // For the program, before it sends a command.
    void expect() { state_ = State::expected; }
    bool is_expected() const { return state_.load(std::memory_order_relaxed) == State::expected; }
    // Ends the wait. False if the reply has not come here, in which case it never will.
    bool take(std::span<std::byte> reply) {
        if (state_.exchange(State::idle) != State::filled) return false;
        std::ranges::copy(std::span(bytes_).first(std::min(reply.size(), bytes_.size())),
                          reply.begin());
        return true;
    }

    // For the daemon. This is only for a success that has no descriptors.
    bool offer(std::span<const std::byte> reply) {
        if (reply.size() > bytes_.size() || !is_expected()) return false;
        std::ranges::copy(reply, bytes_.begin());
        State expected = State::expected;
        return state_.compare_exchange_strong(expected, State::filled);
    }
    // Tells the program to look at the socket.
    void decline() { state_ = State::idle; }

private:
    enum class State : uint32_t { idle, expected, filled };

    std::atomic<State> state_ = State::idle;
    std::array<std::byte, 4092> bytes_{};
};

}  // namespace uroce::abi
