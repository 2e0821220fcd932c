#include "transport/pacer.hpp"

#include <algorithm>

namespace uroce::transport {
namespace {

using namespace std::chrono_literals;

// Software has no line rate, so this stands in for one.
constexpr float kLineRate = 100;
// Leaves a full frame well inside the shortest ACK timeout.
constexpr float kLowestRate = 0.01;
constexpr float kAlphaGain = 1.0 / 64;
constexpr Duration kPeriod = 300us;
// After a cut the rate first only returns to its target. Then the target grows by steps, and
// once congestion is long past, by steps that themselves grow.
constexpr uint32_t kRecoveryPeriods = 2;
constexpr uint32_t kAdditivePeriods = 50;
constexpr float kStep = 0.02;
// How late a worker may wake up and still make up for it.
constexpr Duration kLimitSlack = 2ms;
constexpr Duration kCongestionSlack = 100us;

}  // namespace

void Pacer::set_limit(uint32_t kilobits, Time now) {
    limit_ = kilobits / 1e6F;
    next_send_ = limit_ > 0 || rate_ > 0 ? now : kAnyTime;
}

void Pacer::on_cnp(Time now) {
    recover(now);
    if (rate_ == 0) {
        target_ = rate_ = limit_ > 0 ? limit_ : kLineRate;
        alpha_ = 1;
        next_send_ = std::max(next_send_, now);
    }
    target_ = rate_;
    rate_ = std::max(rate_ * (1 - alpha_ / 2), kLowestRate);
    alpha_ += (1 - alpha_) * kAlphaGain;
    quiet_periods_ = 0;
    period_start_ = now;
}

void Pacer::recover(Time now) {
    for (; rate_ > 0 && now - period_start_ >= kPeriod; period_start_ += kPeriod) {
        alpha_ *= 1 - kAlphaGain;
        ++quiet_periods_;
        if (quiet_periods_ > kRecoveryPeriods) target_ += kStep;
        if (quiet_periods_ > kAdditivePeriods)
            target_ += kStep * (quiet_periods_ - kAdditivePeriods);
        rate_ = (rate_ + target_) / 2;
        if (rate_ >= kLineRate) rate_ = 0;
    }
}

void Pacer::charge(uint64_t bytes, Time now) {
    recover(now);
    const bool congested = rate_ > 0 && (limit_ == 0 || rate_ < limit_);
    const double rate = congested ? rate_ : limit_;
    if (rate == 0) {
        next_send_ = kAnyTime;
        return;
    }
    const Time earliest = now - (congested ? kCongestionSlack : kLimitSlack);
    next_send_ = std::max(next_send_, earliest) + Duration(static_cast<int64_t>(8 * bytes / rate));
}

}  // namespace uroce::transport
