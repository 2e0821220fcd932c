// What the policies in this folder decide. They read no clock and make no system call, so tests
// drive them in virtual time. thread.hpp carries their decisions out.
#pragma once

#include <cstdint>

#include "base/time.hpp"

namespace uroce::sched {

struct Action {
    enum Kind : uint8_t { spin, yield, sleep };

    Kind kind = spin;
    Duration time{};  // of a sleep

    bool operator==(const Action&) const = default;
};

// A set of CPUs as one word. Past 64 they share bits, which is good enough for a hint.
using CpuBits = uint64_t;

}  // namespace uroce::sched
