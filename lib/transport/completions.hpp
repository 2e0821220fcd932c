// The producing side of completion queues.
#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <functional>
#include <string>
#include <vector>

#include "abi/commands.hpp"

namespace uroce::transport {

// Tells an object's owner of an async event. Any engine may call it.
using RaiseEvent = std::function<void(ibv_event_type)>;
// Tells an object's owner why something failed, in one line.
using Explain = std::function<void(abi::Blame, std::string)>;

class CompletionQueue {
public:
    // Unpolled entries beyond `asked` are explained, and beyond `granted` they overrun the queue.
    struct Depth {
        uint32_t asked;
        uint32_t granted;
    };

    CompletionQueue(abi::CqHeader& header, const std::vector<abi::Ring>& ring_per_engine,
                    Depth depth, std::function<void()> notify, RaiseEvent raise, Explain explain);

    // Each engine has a ring of its own, which nothing else may be using during these calls.
    uint32_t unpolled(unsigned engine) const;
    void move_to(unsigned engine, abi::Ring ring, Depth depth);
    // As a ConnectX does, sends the event for entries that came after the last event, and
    // before the queue was armed.
    void notify_of_unpolled(unsigned engine);

private:
    friend class CompletionWriter;

    struct alignas(abi::kCacheLine) Ring {
        CompletionQueue* queue = nullptr;
        abi::Ring ring;
        uint32_t produced = 0;
        uint32_t consumed = 0;       // as last seen
        Depth depth;                 // once explained, `asked` is raised to `granted`
        uint32_t solicited_end = 0;  // just past the newest solicited entry
        bool unpublished = false;
        bool solicited = false;
        Ring* next_unpublished = nullptr;

        void solicit() {
            solicited = true;
            solicited_end = produced;
        }
    };

    abi::Cqe* claim(Ring& cq_ring);
    [[gnu::cold]] bool take_spare_entry(Ring& cq_ring);
    void publish(Ring& cq_ring);
    void notify_if_armed(const Ring& cq_ring, bool solicited, uint32_t covered);

    abi::CqHeader& header_;
    std::vector<Ring> rings_;
    std::function<void()> notify_;
    RaiseEvent raise_;
    Explain explain_;
    std::atomic<bool> spare_explained_ = false;
    std::atomic<bool> overrun_ = false;
};

// One engine's new completions. They become visible at publish, once their DMA writes are done.
class CompletionWriter {
public:
    explicit CompletionWriter(unsigned engine) : engine_(engine) {}

    // Returns the entry, or null if the queue has overrun.
    abi::Cqe* add(CompletionQueue& queue, const abi::Cqe& completion, bool solicited);
    // Gives an unpublished entry an error status after all.
    void revise(CompletionQueue& queue, abi::Cqe& entry, ibv_wc_status status) const;
    void publish();

private:
    unsigned engine_;
    CompletionQueue::Ring* unpublished_ = nullptr;
};

}  // namespace uroce::transport
