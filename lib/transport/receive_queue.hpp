#pragma once

#include <array>
#include <cstdint>

#include "abi/rings.hpp"
#include "transport/completions.hpp"
#include "transport/keys.hpp"
#include "transport/scatter_list.hpp"

namespace uroce::transport {

// A private copy of a receive WQE, whose slot the program may already be using again.
struct ReceiveRequest {
    abi::ReceiveWqe wqe{};
    std::array<ibv_sge, abi::kMaxSges> sges;

    ScatterList sge_list() const {
        return {reinterpret_cast<const uint8_t*>(sges.data()), wqe.sge_count};
    }
};

// The consuming side of a QP's receive queue or of an SRQ.
class ReceiveQueue {
public:
    ReceiveQueue() = default;
    ReceiveQueue(abi::Ring ring, PdId pd) : pd(pd), ring_(ring) {}

    bool take(ReceiveRequest& request);
    uint32_t posted();
    void move_to(abi::Ring ring);
    // Skips all that has been posted.
    void reset();
    uint32_t taken() const { return consumed_; }
    const abi::Ring& ring() const { return ring_; }

    PdId pd{};

    // The rest is for SRQs.
    uint32_t number = 0;
    uint32_t limit = 0;
    RaiseEvent raise;
    // An XRC SRQ serves any QP of its domain, and has a CQ of its own.
    const void* xrc_domain = nullptr;
    CompletionQueue* xrc_cq = nullptr;

private:
    abi::Ring ring_;
    uint32_t produced_ = 0;  // as last seen
    uint32_t consumed_ = 0;
};

}  // namespace uroce::transport
