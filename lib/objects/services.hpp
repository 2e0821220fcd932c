// What all of a daemon's devices share.
#pragma once

#include <deque>

#include "fault/injector.hpp"
#include "objects/event_loop.hpp"
#include "objects/explanations.hpp"
#include "objects/life_sign.hpp"
#include "worker/capture.hpp"
#include "worker/frames.hpp"
#include "worker/worker.hpp"

namespace uroce::objects {

class ClientProcess;

struct Services {
    const worker::FramePool& pool;
    std::deque<worker::Worker>& workers;
    EventLoop loop;
    Explanations explanations;
    fault::Injector faults;
    worker::Capture capture;
    LifeSign life_sign;
    std::map<abi::Token, std::weak_ptr<ClientProcess>> processes;

    // After this, no worker still uses what was erased from a table before it.
    void await_workers() const {
        for (worker::Worker& worker : workers) worker.call([] {});
    }
};

}  // namespace uroce::objects
