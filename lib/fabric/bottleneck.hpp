// A switch's egress port as arithmetic: a rate, a tail-drop queue, and ECN marking by depth.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <random>

#include "base/time.hpp"
#include "worker/port.hpp"

namespace uroce::fabric {

// Holds no frames. Its caller keeps each until its release time; those never go backwards.
class Bottleneck {
public:
    struct Settings {
        uint64_t bits_per_second = 0;  // must be positive
        uint64_t queue_bytes = 1 << 20;
        // The chance of a mark rises from none to `top_chance` between these depths. Deeper than
        // that, every frame is marked.
        uint64_t mark_from = queue_bytes / 32;
        uint64_t mark_all_from = queue_bytes / 2;
        double top_chance = 0.2;
    };
    using Admission = worker::Port::Admission;

    explicit Bottleneck(const Settings& settings)
        : settings_(settings), nanoseconds_per_byte_(8e9 / settings.bits_per_second) {}

    // Nothing if the queue is full. An empty queue takes any frame.
    std::optional<Admission> admit(Time now, size_t frame_size) {
        if (idle_at_ < now) idle_at_ = now;
        const double depth = (idle_at_ - now).count() / nanoseconds_per_byte_;
        if (depth > 0 && depth + frame_size > settings_.queue_bytes) return std::nullopt;

        const double nanoseconds = frame_size * nanoseconds_per_byte_ + fraction_;
        const auto whole = static_cast<Duration::rep>(nanoseconds);
        fraction_ = nanoseconds - whole;
        idle_at_ += Duration(whole);
        return Admission{idle_at_, marks(depth)};
    }

private:
    bool marks(double depth) {
        if (depth <= settings_.mark_from) return false;
        if (depth >= settings_.mark_all_from) return true;
        const double ramp =
            (depth - settings_.mark_from) / (settings_.mark_all_from - settings_.mark_from);
        return random_() < ramp * settings_.top_chance * std::minstd_rand::max();
    }

    Settings settings_;
    double nanoseconds_per_byte_;
    Time idle_at_;
    double fraction_ = 0;  // of a nanosecond, by which idle_at_ is early
    std::minstd_rand random_;
};

}  // namespace uroce::fabric
