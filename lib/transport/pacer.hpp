// How fast a QP may send: the lower of its own rate limit and what DCQCN allows.
#pragma once

#include <cstdint>

#include "base/time.hpp"

namespace uroce::transport {

// Keeps no timer: the rate recovers only as the QP sends, so a stalled one gains nothing.
class Pacer {
public:
    // In kb/s, as IBV_QP_RATE_LIMIT. 0 lifts the limit.
    void set_limit(uint32_t kilobits, Time now);
    void on_cnp(Time now);
    // Accounts for bytes that were just sent.
    void charge(uint64_t bytes, Time now);

    bool is_active() const { return next_send_ != kAnyTime; }
    Time next_send() const { return next_send_; }

private:
    static constexpr Time kAnyTime = Time::min();

    void recover(Time now);

    // Rates are in Gb/s, which is bits per nanosecond. Zero means no restriction.
    float limit_ = 0;
    float rate_ = 0;
    float target_ = 0;
    float alpha_ = 0;  // how congested the path has been lately, from 0 to 1
    uint32_t quiet_periods_ = 0;
    uint64_t bytes_since_cut_ = 0;
    Time period_start_;
    Time next_send_ = kAnyTime;
};

}  // namespace uroce::transport
