// One lcore's loop. It alone runs its QPs. It polls while there is work, then yields, then sleeps.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <optional>
#include <vector>

#include "abi/hints.hpp"
#include "base/fd.hpp"
#include "base/time.hpp"
#include "dma/helper.hpp"
#include "sched/worker_policy.hpp"

namespace uroce::worker {

class DeviceQueue;

uint64_t cycles_in(Duration time);

class Worker {
public:
    Worker(unsigned index, bool never_yields);

    // Before run.
    void add_queue(DeviceQueue& queue);
    void publish_hints_in(abi::WorkerHints& hints) { hints_ = &hints; }

    // With a helper, a second thread makes half the copies of bulk traffic.
    void run(bool with_helper);
    void stop();
    // For any thread that has put something in one of this worker's rings.
    void wake();

    // For the control plane: runs `function` between two turns, and waits for it. Once it has
    // returned, the worker holds no pointer that it found in a table before. What programs have
    // posted by now gets a turn first.
    void call(const std::function<void()>& function);

    // Inside call. The program writes to `wake_descriptor` if it rings while the worker sleeps.
    void add_doorbell(abi::Doorbell& doorbell, DeviceQueue& queue, int wake_descriptor);
    void remove_doorbell(abi::Doorbell& doorbell, int wake_descriptor);

    // For a device queue that needs its DMA queues back in the middle of a turn.
    void await_helper() {
        if (helper_is_busy_) finish_helper_job();
    }

    const unsigned index;
    const bool never_yields;

private:
    struct Bell {
        abi::Doorbell* doorbell;
        DeviceQueue* queue;
    };

    // A turn, in worker_turn.cpp.
    bool turn(Time now);
    void move_frames_alone();
    bool move_frames_with_helper();
    void start_helper_job(const dma::Helper::Job& job);
    void finish_helper_job();
    template <class Step>
    void for_each_queue(Step step) const;

    // Between turns, in worker.cpp.
    void publish_hints(sched::CpuBits cpus);
    void become_awake();
    void serve_call();
    bool serve_call_for_sleeper();
    bool has_work() const;
    Time next_deadline() const;
    void sleep(Duration poll_interval);
    void set_asleep(bool asleep);
    void watch(int descriptor) const;

    std::vector<DeviceQueue*> queues_;
    std::vector<Bell> bells_;
    bool must_poll_a_port_ = false;
    Fd events_;
    Fd wake_event_;

    sched::WorkerPolicy policy_;
    abi::WorkerHints unpublished_hints_{};
    abi::WorkerHints* hints_ = &unpublished_hints_;
    std::optional<dma::Helper> helper_;
    bool helper_is_busy_ = false;
    bool was_helped_ = false;  // in this turn
    // Whether this thread gathered the frames that were sent last, and so has them in its cache.
    bool gathered_here_ = true;

    // A lock on all of the worker's state, which the worker holds unless it sleeps.
    std::atomic_flag awake_;
    bool is_running_ = false;
    Time sleeps_until_ = kNever;
    alignas(abi::kCacheLine) std::atomic<const std::function<void()>*> request_ = nullptr;
    std::exception_ptr failure_;
    std::atomic<bool> asleep_ = false;
    std::atomic<bool> stopping_ = false;
};

}  // namespace uroce::worker
