#pragma once

#include <algorithm>

#include "base/time.hpp"

namespace uroce {

// A spell of doing without something that has gone wrong. Once may be an accident, so the spell
// grows only while it keeps going wrong.
class BackOff {
public:
    bool holds(Time now) const { return now < until_; }

    void trip(Time now) {
        spell_ = now - until_ < kSoonAfter ? std::min(spell_ * 3, kLongest) : kShortest;
        until_ = now + spell_;
    }

private:
    static constexpr Duration kShortest = std::chrono::microseconds(100);
    static constexpr Duration kLongest = std::chrono::milliseconds(100);
    static constexpr Duration kSoonAfter = std::chrono::milliseconds(5);

    Time until_;
    Duration spell_ = kShortest;
};

}  // namespace uroce
