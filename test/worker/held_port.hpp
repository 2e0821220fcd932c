// A port whose far side the test holds.
#pragma once

#include <sys/eventfd.h>

#include <deque>
#include <mutex>

#include "base/fd.hpp"
#include "support/catch.hpp"
#include "support/rig.hpp"
#include "worker/frames.hpp"
#include "worker/port.hpp"

namespace uroce::worker {

using test::Frame;
using Frames = std::vector<Frame>;

// It has one queue, so only worker 0 uses it.
class HeldPort final : public Port {
public:
    HeldPort(const FramePool& pool, bool signals_arrivals)
        : pool_(pool), arrival_(signals_arrivals ? ::eventfd(0, EFD_CLOEXEC) : -1) {}

    void inject(const Frames& frames) {
        const std::scoped_lock lock(lock_);
        for (const Frame& frame : frames) REQUIRE(arriving_.push(pool_.copy(frame)));
        if (arrival_ && signals_wanted_) ::eventfd_write(arrival_.get(), 1);
    }
    size_t sent_count() {
        const std::scoped_lock lock(lock_);
        return sent_.size();
    }
    Frames take_sent() {
        const std::scoped_lock lock(lock_);
        return std::exchange(sent_, {});
    }

    unsigned queues() const override { return 1; }
    size_t receive(unsigned /*queue*/, std::span<rte_mbuf*> frames) override {
        const std::scoped_lock lock(lock_);
        const size_t count = std::min(arriving_.size(), frames.size());
        for (rte_mbuf*& frame : frames.first(count)) frame = arriving_.take();
        return count;
    }
    size_t transmit(unsigned /*queue*/, std::span<rte_mbuf*> frames) override {
        const std::scoped_lock lock(lock_);
        frames = frames.first(std::min<size_t>(frames.size(), longest_burst));
        for (rte_mbuf* frame : frames)
            sent_.emplace_back(contents(frame).begin(), contents(frame).end());
        free_frames(frames);
        return frames.size();
    }
    int wake_descriptor(unsigned /*queue*/) const override { return arrival_.get(); }
    void before_sleep(unsigned /*queue*/) override { signals_wanted_ = true; }
    void after_sleep(unsigned /*queue*/) override { signals_wanted_ = false; }
    Link link() override { return {.up = true}; }

    // What one call of `transmit` takes. With 0 the port is full.
    std::atomic<size_t> longest_burst = SIZE_MAX;

private:
    const FramePool& pool_;
    const Fd arrival_;
    std::atomic<bool> signals_wanted_ = false;
    std::mutex lock_;
    FrameQueue arriving_;
    Frames sent_;
};

}  // namespace uroce::worker
