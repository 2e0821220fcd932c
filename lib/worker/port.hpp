// What a worker needs from whatever carries a device's frames.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "base/time.hpp"
#include "wire/address.hpp"

struct rte_mbuf;

namespace uroce::worker {

// Worker N alone uses queue N. The control plane calls the rest, from its own thread.
class Port {
public:
    virtual ~Port() = default;

    // From 1 to the number of workers.
    virtual unsigned queues() const = 0;
    // Each frame is one segment with its VLAN tag in place, whatever the driver delivers. Frames
    // may be shared, so the caller doesn't write to them.
    virtual size_t receive(unsigned queue, std::span<rte_mbuf*> frames) = 0;
    // Takes over as many leading frames as it returns.
    virtual size_t transmit(unsigned queue, std::span<rte_mbuf*> frames) = 0;

    // Frames come only from the workers' own transmit calls, on the same queue.
    virtual bool is_internal() const { return false; }
    // Signals (edge-triggered) a frame's arrival between the two calls below. If it is -1, an idle
    // worker polls with a bounded back-off instead.
    virtual int wake_descriptor(unsigned /*queue*/) const { return -1; }
    virtual void before_sleep(unsigned /*queue*/) {}
    virtual void after_sleep(unsigned /*queue*/) {}

    // A port of the built-in switch may have a rate. Every frame for the device, its own included,
    // then waits in the switch's queue: `admit` says until when, or nothing if that is full.
    struct Admission {
        Time release;
        bool congested;  // the frame is to get the ECN mark
    };
    virtual bool has_rate() const { return false; }
    virtual std::optional<Admission> admit(Time now, size_t /*frame_size*/) {
        return Admission{now, false};
    }

    struct Link {
        bool up = false;
        uint32_t megabits = 0;  // 0 if unknown
    };
    virtual Link link() = 0;
    // Every unicast and multicast MAC that the device must receive.
    virtual void accept(std::span<const wire::Mac> /*macs*/) {}
    // Frames that the driver or the port lost on receipt.
    virtual uint64_t missed() const { return 0; }
};

}  // namespace uroce::worker
