// The producing side of completion queues.
#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <functional>
#include <vector>

#include "abi/rings.hpp"

namespace uroce::transport {

// Tells an object's owner of an async event. Any worker may call it.
using RaiseEvent = std::function<void(ibv_event_type)>;

class CompletionQueue {
public:
    CompletionQueue(abi::CqHeader& header, const std::vector<abi::Ring>& ring_per_worker,
                    std::function<void()> notify, RaiseEvent raise);

    // Both run on that worker.
    uint32_t unpolled(unsigned worker) const;
    void move_to(unsigned worker, abi::Ring ring);

private:
    friend class CompletionBatch;

    struct alignas(abi::kCacheLine) Feed {
        CompletionQueue* queue = nullptr;
        abi::Ring ring;
        uint32_t produced = 0;
        uint32_t consumed = 0;  // as last seen
        bool unpublished = false;
        bool solicited = false;
        Feed* next_unpublished = nullptr;
    };

    abi::Cqe* claim(Feed& feed);
    void publish(Feed& feed);

    abi::CqHeader& header_;
    std::vector<Feed> feeds_;
    std::function<void()> notify_;
    RaiseEvent raise_;
    std::atomic<bool> overrun_ = false;
};

// One worker's new completions. Programs see them at publish, once their data has landed.
class CompletionBatch {
public:
    explicit CompletionBatch(unsigned worker) : worker_(worker) {}

    // Returns the entry, or null if the queue has overrun.
    abi::Cqe* add(CompletionQueue& queue, const abi::Cqe& completion, bool solicited);
    // Gives an unpublished entry an error status after all.
    void revise(CompletionQueue& queue, abi::Cqe& entry, ibv_wc_status status) const;
    void publish();

private:
    unsigned worker_;
    CompletionQueue::Feed* unpublished_ = nullptr;
};

}  // namespace uroce::transport
