// Pure code is handed a Time and never reads the clock, so tests can run it in virtual time.
#pragma once

#include <chrono>

namespace uroce {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;

inline constexpr Time kNever = Time::max();

}  // namespace uroce
