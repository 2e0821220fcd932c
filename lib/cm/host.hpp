// What the connection manager needs from the daemon.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>

#include "abi/commands.hpp"
#include "addressing/stack.hpp"
#include "cm/endpoint.hpp"
#include "cm/mad.hpp"

namespace uroce::cm {

enum class ChannelId : uint64_t {};

// The process behind a command. The default is nobody.
struct Caller {
    uid_t uid = -1;
    pid_t pid = 0;
    uint64_t run = 0;
};

struct DeviceView {
    uint64_t guid;
    wire::Mtu mtu;
    addressing::Stack& stack;
};

// None of these may call back into the manager.
class Host {
public:
    virtual ~Host() = default;

    virtual unsigned device_count() const = 0;
    virtual DeviceView device(unsigned index) = 0;
    // Whether one of the kernel's interfaces has this address.
    virtual bool kernel_has(const Endpoint& address) const = 0;
    virtual bool kernel_has_route_to(const Endpoint& address) const = 0;
    // From QP 1 to QP 1. The path's next hop is known.
    virtual void send(unsigned device, const addressing::Path& path, const Mad& mad) = 0;
    virtual void event_queued(ChannelId channel) = 0;
    virtual void explain(const Caller& to, abi::Blame blame, std::string text) = 0;
};

}  // namespace uroce::cm
