#pragma once

#include <vector>

#include "dma/queue.hpp"
#include "transport/frame_batch.hpp"

namespace uroce::transport {

class Qp;

// Frames that have left the engine without their payloads. See Engine::ship.
class Shipment {
public:
    Shipment() { senders_.reserve(FrameBatch::kCapacity); }

    // Fetches the payloads and seals the frames. It touches no QP, so the engine may run meanwhile.
    void fill() {
        if (dma_.flush_until_failure()) frames.seal();
    }

    FrameBatch frames;

private:
    friend class Engine;

    dma::Queue dma_;
    std::vector<Qp*> senders_;
};

}  // namespace uroce::transport
