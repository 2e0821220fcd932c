#pragma once

#include "base/back_off.hpp"
#include "base/yielder.hpp"

namespace uroce::worker {

// Tells when a worker is streaming: moving full bursts without a break. Then a second core is worth
// using, and programs can afford to nap. A stream that soon breaks shows that they could not.
class Stream {
public:
    bool has_begun() const { return since_ != kNever; }
    bool is_on() const { return on_; }

    void note_full_burst(Time now) {
        if (now - last_burst_ > Yielder::kLostSlice) note_break(now);
        if (since_ == kNever) since_ = now;
        last_burst_ = now;
        on_ = now - since_ > kRunUp && !broken_.holds(now);
    }

    void note_break(Time now) {
        if (on_ && now - since_ < 3 * kRunUp) broken_.trip(now);
        on_ = false;
        since_ = kNever;
    }

    void note_small_burst(Time now) {
        if (now - last_burst_ > kRunUp) note_break(now);
    }

private:
    static constexpr Duration kRunUp = std::chrono::microseconds(200);

    bool on_ = false;
    Time since_ = kNever;
    Time last_burst_;
    BackOff broken_;
};

}  // namespace uroce::worker
