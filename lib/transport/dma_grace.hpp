// A key is checked when a copy is asked for, and the copy is made a little later. So a bind or an
// invalidation may complete only once the device's other engines have made the copies that they had
// asked for by then.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "abi/limits.hpp"
#include "abi/rings.hpp"

namespace uroce::transport {

class DmaGrace {
public:
    // One for each engine of a device. It is odd while that engine has copies outstanding.
    struct alignas(abi::kCacheLine) Count {
        std::atomic<uint32_t> value = 0;
    };
    using Counts = std::array<Count, abi::kMaxWorkers>;

    DmaGrace(Counts& counts, unsigned engine) : counts_(counts), own_(counts[engine].value) {}

    // The window's lock orders the first of these before a change of that window.
    void note_copies_asked() { advance(); }
    void note_copies_done() { advance(); }

    // After a window has changed.
    void begin() {
        for (size_t i = 0; i < counts_.size(); ++i) seen_[i] = counts_[i].value;
    }
    bool has_passed() const {
        for (size_t i = 0; i < counts_.size(); ++i)
            if (&counts_[i].value != &own_ && seen_[i] % 2 == 1 && counts_[i].value == seen_[i])
                return false;
        return true;
    }

private:
    void advance() {
        own_.store(own_.load(std::memory_order_relaxed) + 1, std::memory_order_release);
    }

    Counts& counts_;
    std::atomic<uint32_t>& own_;
    std::array<uint32_t, abi::kMaxWorkers> seen_{};
};

}  // namespace uroce::transport
