// A stack in virtual time that keeps what it sends, and shorthand for addresses.
#pragma once

#include <string_view>
#include <vector>

#include "addressing/stack.hpp"
#include "base/error.hpp"
#include "support/errors.hpp"

namespace uroce::test {

using Frame = std::vector<uint8_t>;

inline wire::Gid ip(std::string_view text) { return wire::Gid::parse(text).value(); }
inline wire::Mac mac(unsigned number) {
    return {{2, 0, 0, 0, static_cast<uint8_t>(number >> 8), static_cast<uint8_t>(number)}};
}
inline addressing::Address address(std::string_view text, uint8_t length, uint32_t vlan = 0) {
    return {.ip = ip(text), .prefix_length = length, .vlan = wire::VlanId(vlan)};
}

// The MAC that a path's frames go to through the port, or "none".
inline std::string target_of(const addressing::Path& path) {
    const uint64_t target = path.next_hop->target;
    return target & addressing::NextHop::kPort ? wire::Mac::from_integer(target).to_string()
                                               : "none";
}

struct Station {
    explicit Station(const addressing::Settings& settings)
        : stack(settings,
                [this](wire::Bytes frame) { sent.emplace_back(frame.begin(), frame.end()); }) {}

    addressing::Path path(uint32_t gid_index, std::string_view destination) {
        return stack.resolve({.gid_index = gid_index, .destination = ip(destination)}, now);
    }
    template <class Change>
    bool change(Change edit) {
        addressing::Settings settings = stack.settings();
        edit(settings);
        return stack.configure(settings, now);
    }
    void wait(Duration duration) {
        const Time end = now + duration;
        while (stack.next_deadline() <= end) stack.tick(now = std::max(now, stack.next_deadline()));
        now = end;
    }
    std::vector<Frame> take() { return std::exchange(sent, {}); }
    void send_to(Station& peer) {
        for (const Frame& frame : take()) peer.stack.receive(frame, peer.now);
    }

    Time now{};
    std::vector<Frame> sent;
    addressing::Stack stack;
};

}  // namespace uroce::test
