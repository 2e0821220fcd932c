#pragma once

#include <mutex>
#include <set>

#include "verbs/context.hpp"

namespace uroce::verbs {

struct Cq;

struct CompletionChannel : ibv_comp_channel {
    using Base = ibv_comp_channel;

    void attach(Cq& cq) {
        const std::scoped_lock guard(lock);
        owed_last_event.insert(&cq);
        ++refcnt;
    }
    void detach(Cq& cq) {
        const std::scoped_lock guard(lock);
        owed_last_event.erase(&cq);
        --refcnt;
    }

    abi::Handle handle = 0;
    GuestFd socket;
    std::shared_ptr<std::atomic<bool>> context_is_closed;
    std::mutex lock;
    // With the daemon gone, each CQ gets a last event, so that its flushed completions are seen.
    std::set<Cq*> owed_last_event;
};

}  // namespace uroce::verbs
