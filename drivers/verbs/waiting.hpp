// Carries out sched::PollPolicy for one of the program's threads.
#pragma once

#include <span>

#include "abi/hints.hpp"
#include "sched/poll_policy.hpp"

namespace uroce::verbs {

class Waiting {
public:
    static Waiting& of_this_thread() {
        [[gnu::tls_model("initial-exec")]] static constinit thread_local Waiting waiting;
        return waiting;
    }

    void note_progress() { policy_.note_progress(); }
    // Returns whether the thread has waited.
    bool after_empty_poll(const void* cq, std::span<const abi::Doorbell> doorbells,
                          const abi::DaemonPage& daemon);

private:
    sched::PollPolicy policy_;
    sched::CoreSharing core_;
};

}  // namespace uroce::verbs
