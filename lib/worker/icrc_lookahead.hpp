// Lets the DMA helper check the ICRCs of a burst while the worker receives it, a little behind.
#pragma once

#include <array>
#include <atomic>

#include "abi/rings.hpp"
#include "base/prefetch.hpp"
#include "transport/built_frames.hpp"
#include "wire/icrc.hpp"
#include "worker/frames.hpp"

namespace uroce::worker {

class IcrcLookahead {
public:
    // For the worker, before the helper starts.
    void list(const FrameQueue& arrived) {
        count_ = std::min(arrived.size(), frames_.size());
        for (size_t i = 0; i < count_; ++i) frames_[i] = contents(arrived[i]);
        checked_.store(0, std::memory_order_relaxed);
        known_ = taken_ = 0;
    }

    // For the helper. It stops at a frame that is no good, and leaves the rest to the worker.
    void check() {
        prefetch_from_other_core(std::span(frames_).first(count_));
        size_t good = 0;
        for (wire::Packet packet; good < count_;) {
            if (wire::parse(frames_[good], packet) != wire::Parsed::roce ||
                !wire::icrc_is_valid(packet))
                break;
            if (++good % kStep == 0) checked_.store(good, std::memory_order_release);
        }
        checked_.store(good, std::memory_order_release);
    }

    // For the worker: whether the oldest frame is known to have the right ICRC. If not, the helper
    // is done with it too, which may take `await_helper`.
    template <class Await>
    bool oldest_has_good_icrc(const Await& await_helper) {
        if (taken_ >= count_) return false;
        if (is_oldest_checked()) return true;
        await_helper();
        if (is_oldest_checked()) return true;
        count_ = 0;
        return false;
    }
    void note_oldest_taken() { ++taken_; }

private:
    // Progress is told seldom, since each telling moves a cache line.
    static constexpr size_t kStep = 8;

    bool is_oldest_checked() {
        if (taken_ >= known_) known_ = checked_.load(std::memory_order_acquire);
        return taken_ < known_;
    }

    std::array<wire::Bytes, transport::BuiltFrames::kCapacity> frames_{};
    size_t count_ = 0;
    alignas(abi::kCacheLine) std::atomic<size_t> checked_ = 0;
    alignas(abi::kCacheLine) size_t known_ = 0;
    size_t taken_ = 0;
};

}  // namespace uroce::worker
