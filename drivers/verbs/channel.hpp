#pragma once

#include <memory>
#include <set>

#include "verbs/context.hpp"

namespace uroce::verbs {

struct Cq;

struct CompletionChannel : ibv_comp_channel {
    using Base = ibv_comp_channel;

    void attach(Cq& cq) {
        const std::scoped_lock guard(gate->lock);
        owed_last_event.insert(&cq);
        ++refcnt;
    }
    void detach(Cq& cq) {
        const std::scoped_lock guard(gate->lock);
        owed_last_event.erase(&cq);
        --refcnt;
    }

    Context* owner = nullptr;
    abi::Handle handle = 0;
    shim::OwnedFile socket;
    std::shared_ptr<EventGate> gate;
    // With the daemon gone, each CQ gets a last event, so that its flushed completions are seen.
    std::set<Cq*> owed_last_event;
};

}  // namespace uroce::verbs
