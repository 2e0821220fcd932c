// DCQCN's constants suit one link speed and a fabric that never drops. Here a port may have any
// rate, and its queue may take many periods to drain. So cuts and periods also wait for bytes to
// have been sent, and the additive step follows the rate.
#include "transport/pacer.hpp"

#include <algorithm>
#include <cmath>

namespace uroce::transport {
namespace {

using namespace std::chrono_literals;

// Software has no line rate. The first cut starts from one of these, and the other ends pacing.
constexpr float kFirstRate = 10;
constexpr float kFreeRate = 100;
// Leaves a full frame well inside the shortest ACK timeout.
constexpr float kLowestRate = 0.01;

constexpr float kAlphaGain = 1.0 / 16;
constexpr uint64_t kBytesPerCut = 32 << 10;
constexpr Duration kShortestPeriod = 300us;
constexpr uint64_t kBytesPerPeriod = 16 << 10;
// After a cut the rate first only returns to its target. Then the target grows by steps, and
// once congestion is long past, by steps that themselves grow.
constexpr uint32_t kRecoveryPeriods = 2;
constexpr uint32_t kAdditivePeriods = 50;
constexpr float kStepAtOneGigabit = 0.01;
// What a QP knows of a path that it has not used for this long is out of date.
constexpr Duration kMemory = 1s;

// How late a QP may get its turn and still make up for it.
constexpr Duration kLimitSlack = 2ms;
constexpr Duration kCongestionSlack = 100us;

Duration time_to_send(uint64_t bytes, double rate) {
    return Duration(std::llround(8 * bytes / rate));
}

}  // namespace

void Pacer::set_limit(uint32_t kilobits, Time now) {
    limit_ = kilobits / 1e6F;
    next_send_ = limit_ > 0 || rate_ > 0 ? now : kAnyTime;
}

void Pacer::on_cnp(Time now) {
    const bool has_risen = quiet_periods_ > 0;
    quiet_periods_ = 0;
    period_start_ = now;
    if (rate_ == 0) {
        target_ = rate_ = limit_ > 0 ? std::min(limit_, kFirstRate) : kFirstRate;
        alpha_ = 1;
        next_send_ = std::max(next_send_, now);
    } else if (bytes_since_cut_ < kBytesPerCut) {
        return;
    }
    // A run of cuts overshoots, so the target stays above it.
    target_ = has_risen ? rate_ : std::min(target_, 2 * rate_);
    rate_ = std::max(rate_ * (1 - alpha_ / 2), kLowestRate);
    alpha_ += (1 - alpha_) * kAlphaGain;
    bytes_since_cut_ = 0;
}

void Pacer::recover(Time now) {
    if (now - period_start_ < std::max(kShortestPeriod, time_to_send(kBytesPerPeriod, rate_)))
        return;
    const bool forgotten = now - period_start_ > kMemory;
    period_start_ = now;
    alpha_ *= 1 - kAlphaGain;
    const float step = kStepAtOneGigabit * std::sqrt(rate_);
    if (++quiet_periods_ > kRecoveryPeriods) target_ += step;
    if (quiet_periods_ > kAdditivePeriods) target_ += step * (quiet_periods_ - kAdditivePeriods);
    rate_ = (rate_ + target_) / 2;
    if (forgotten || rate_ >= kFreeRate) rate_ = 0;
}

void Pacer::charge(uint64_t bytes, Time now) {
    if (rate_ > 0) recover(now);
    bytes_since_cut_ += bytes;
    const bool congested = rate_ > 0 && (limit_ == 0 || rate_ < limit_);
    const float rate = congested ? rate_ : limit_;
    const Time earliest = now - (congested ? kCongestionSlack : kLimitSlack);
    next_send_ = rate > 0 ? std::max(next_send_, earliest) + time_to_send(bytes, rate) : kAnyTime;
}

}  // namespace uroce::transport
