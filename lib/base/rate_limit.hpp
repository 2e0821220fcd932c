#pragma once

#include <algorithm>
#include <chrono>

#include "base/time.hpp"

namespace uroce {

// A token bucket: admits `burst` events at once, and from then on one each `interval`.
class RateLimit {
public:
    RateLimit() = default;
    RateLimit(unsigned burst, Duration interval) : burst_(burst), interval_(interval) {}

    bool admit(Time now) {
        const Time full_again = std::max(full_at_, now) + interval_;
        if (full_again - now > burst_ * interval_) return false;
        full_at_ = full_again;
        return true;
    }

private:
    unsigned burst_ = 32;
    Duration interval_ = std::chrono::milliseconds(100);
    Time full_at_;
};

}  // namespace uroce
