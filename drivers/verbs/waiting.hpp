// What a program's thread does while it waits for a worker, which may need this very core.
#pragma once

#include <span>

#include "abi/rings.hpp"
#include "base/yielder.hpp"

namespace uroce::verbs {

class Waiting {
public:
    using Workers = std::span<const abi::Doorbell>;

    static Waiting& of_this_thread() {
        [[gnu::tls_model("initial-exec")]] static constinit thread_local Waiting waiting;
        return waiting;
    }

    void note_progress() {
        polls_ = 0;
        next_policy_check_ = {};
    }
    // Returns whether it gave up the core.
    bool after_empty_poll(const void* cq, Workers workers);

private:
    bool is_plainly_waiting(const void* cq, Time now);
    void wait(Workers workers, Time now);

    Yielder yielder_;
    Duration longest_gap_{};
    Time last_poll_;
    // Empty polls in a row with no work between them, and the CQ of one of them.
    uint64_t polls_ = 0;
    const void* marked_cq_ = nullptr;
    Time next_policy_check_;
    bool is_real_time_ = false;
};

}  // namespace uroce::verbs
