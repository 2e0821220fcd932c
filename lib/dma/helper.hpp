// A second thread that makes one worker's copies for it, so that two cores copy at once.
//
// It does one job at a time, and touches only what that job names: a Queue, and the frames that
// the queue's copies go to or come from. It never touches a QP.
#pragma once

#include <atomic>
#include <functional>
#include <thread>

#include "abi/rings.hpp"
#include "sched/action.hpp"

namespace uroce::dma {

class Helper {
public:
    using Job = std::function<void()>;

    // The thread inherits the caller's affinity.
    Helper();
    Helper(const Helper&) = delete;
    ~Helper();

    // The job must last until `finish`.
    void start(const Job& job);
    // Returns once the job that was started, if any, is done. If the helper has yet to begin it,
    // the caller does it instead, and gets false.
    bool finish();

    // Where it last ran.
    sched::CpuBits cpu() const { return cpu_.load(std::memory_order_relaxed); }

private:
    enum class State : unsigned { idle, offered, running, ended };

    void run();
    void set_state(State state);
    // Returns the new state.
    State await_change_from(State state) const;

    alignas(abi::kCacheLine) std::atomic<State> state_ = State::idle;
    const Job* job_ = nullptr;
    std::atomic<sched::CpuBits> worker_cpu_ = 0;
    std::atomic<sched::CpuBits> cpu_ = 0;
    alignas(abi::kCacheLine) std::jthread thread_;
};

}  // namespace uroce::dma
