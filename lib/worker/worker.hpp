// One lcore's loop. It polls while there is work, then yields, then sleeps.
#pragma once

#include <array>
#include <atomic>
#include <exception>
#include <functional>
#include <optional>
#include <vector>

#include "abi/rings.hpp"
#include "base/fd.hpp"
#include "base/time.hpp"
#include "worker/relay.hpp"
#include "worker/stream.hpp"

namespace uroce::worker {

class DeviceQueue;

uint64_t cycles_in(Duration time);

class Worker {
public:
    Worker(unsigned index, bool never_yields);

    // Before run.
    void add_queue(DeviceQueue& lane);
    // With `cores_to_spare`, a second thread helps with bulk traffic. See Relay.
    void run(bool cores_to_spare);
    void stop();
    // For any thread that has put something in one of this worker's rings.
    void wake();

    // For the control plane: runs `function` between two turns, as the worker, and waits for it.
    // Once it has returned, the worker holds no pointer that it found in a table before.
    void call(const std::function<void()>& function);

    // Inside call. The program writes to `wake_descriptor` if it rings while the worker sleeps.
    void add_doorbell(abi::Doorbell& doorbell, DeviceQueue& lane, int wake_descriptor);
    void remove_doorbell(abi::Doorbell& doorbell, int wake_descriptor);

    const unsigned index;
    const bool never_yields;

private:
    struct Bell {
        abi::Doorbell* doorbell;
        DeviceQueue* lane;
    };

    void run_as(unsigned runner);
    void lead(unsigned runner, Yielder& yielder);
    bool is_shipping(unsigned runner) const;
    bool turn(Time now, std::optional<unsigned> runner = std::nullopt);
    void publish_hints(CpuBits cpus, bool streaming);
    void rest(Time now, Yielder& yielder);
    void become_awake();
    void serve_call();
    bool stand_in();
    bool has_work() const;
    Time next_deadline() const;
    void sleep(Duration idle);
    void set_asleep(bool asleep);
    void watch(int descriptor) const;

    std::vector<DeviceQueue*> queues_;
    std::vector<Bell> bells_;
    bool must_poll_a_port_ = false;
    Fd events_;
    Fd wake_event_;

    bool has_two_runners_ = false;
    Relay relay_;

    // Set by the worker while it is awake. Whoever sets it may act as the worker.
    std::atomic_flag awake_;
    Stream stream_;
    std::array<CpuBits, Relay::kRunners> cpus_{};
    CpuBits hinted_cpus_ = 0;
    bool hinted_streaming_ = false;
    Time last_work_;
    Time sleeps_until_ = kNever;
    alignas(abi::kCacheLine) std::atomic<const std::function<void()>*> request_ = nullptr;
    std::exception_ptr failure_;
    std::atomic<bool> asleep_ = false;
    std::atomic<bool> stopping_ = false;
};

}  // namespace uroce::worker
