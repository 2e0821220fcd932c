#pragma once

#include <algorithm>

#include "base/time.hpp"

namespace uroce::sched {

// Turns a feature off for a while after it fails, for longer each time that it fails again soon.
class BackOff {
public:
    bool is_off(Time now) const { return now < until_; }

    void note_failure(Time now) {
        length_ = now - until_ < kSoonAfter ? std::min(length_ * 3, kLongest) : kShortest;
        until_ = now + length_;
    }

private:
    static constexpr Duration kShortest = std::chrono::microseconds(100);
    static constexpr Duration kLongest = std::chrono::milliseconds(100);
    static constexpr Duration kSoonAfter = std::chrono::milliseconds(5);

    Time until_;
    Duration length_ = kShortest;
};

}  // namespace uroce::sched
