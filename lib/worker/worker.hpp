// One lcore's loop. It polls while there is work, then yields, then sleeps.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <mutex>
#include <vector>

#include "abi/rings.hpp"
#include "base/fd.hpp"
#include "base/time.hpp"

namespace uroce::worker {

class Lane;

uint64_t cycles_in(Duration time);

class Worker {
public:
    Worker(unsigned index, bool never_yields);

    // Before run.
    void add_lane(Lane& lane);
    void run();
    void stop();
    // For any thread that has put something in one of this worker's rings.
    void wake();

    // For the control plane: runs `function` between two turns, as the worker, and waits for it.
    // Once it has returned, the worker holds no pointer that it found in a table before.
    void call(const std::function<void()>& function);

    // Inside call. The program writes to `wake_descriptor` if it rings while the worker sleeps.
    void add_doorbell(abi::Doorbell& doorbell, Lane& lane, int wake_descriptor);
    void remove_doorbell(abi::Doorbell& doorbell, int wake_descriptor);

    const unsigned index;

private:
    struct Bell {
        abi::Doorbell* doorbell;
        Lane* lane;
    };

    bool turn(Time now);
    void serve_call();
    bool has_work() const;
    Time next_deadline() const;
    void sleep(Duration idle);
    void set_asleep(bool asleep);
    void watch(int descriptor) const;

    const bool never_yields_;
    std::vector<Lane*> lanes_;
    std::vector<Bell> bells_;
    bool must_poll_a_port_ = false;
    Fd events_;
    Fd wake_event_;

    // Held by the worker while it is awake. Whoever holds it may act as the worker.
    std::mutex awake_;
    Time last_work_;
    Time sleeps_until_ = kNever;
    alignas(abi::kCacheLine) std::atomic<const std::function<void()>*> request_ = nullptr;
    std::exception_ptr failure_;
    std::atomic<bool> asleep_ = false;
    std::atomic<bool> stopping_ = false;
};

}  // namespace uroce::worker
