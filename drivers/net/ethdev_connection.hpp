// Keeps a memif client connected: its driver tries only once, when the port is started.
#pragma once

#include <cstdint>
#include <mutex>

#include "base/time.hpp"

namespace uroce::net {

class EthdevConnection {
public:
    explicit EthdevConnection(uint16_t port) : port_(port) {}

    // For the control plane to call now and then.
    void maintain(bool link_up);

    // For the worker, around each burst. It never waits, and fails while the port is stopped.
    std::unique_lock<std::mutex> try_use() {
        std::unique_lock lock(restarting_, std::try_to_lock);
        if (lock && !started_) lock.unlock();
        return lock;
    }

private:
    const uint16_t port_;
    std::mutex restarting_;
    bool started_ = false;
    Time next_attempt_{};
};

}  // namespace uroce::net
