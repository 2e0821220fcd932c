#include "transport/completions.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/best_effort.hpp"

namespace uroce::transport {

CompletionQueue::CompletionQueue(abi::CqHeader& header,
                                 const std::vector<abi::Ring>& ring_per_engine, Depth depth,
                                 std::function<void()> notify, RaiseEvent raise, Explain explain)
    : header_(header),
      notify_(std::move(notify)),
      raise_(std::move(raise)),
      explain_(std::move(explain)) {
    rings_.reserve(ring_per_engine.size());
    for (const abi::Ring& ring : ring_per_engine)
        rings_.push_back({.queue = this, .ring = ring, .depth = depth});
}

uint32_t CompletionQueue::unpolled(unsigned engine) const {
    const Ring& cq_ring = rings_[engine];
    return std::min(cq_ring.produced - cq_ring.ring.header().consumed, cq_ring.depth.granted);
}

void CompletionQueue::move_to(unsigned engine, abi::Ring ring, Depth depth) {
    Ring& cq_ring = rings_[engine];
    cq_ring.consumed = cq_ring.produced - unpolled(engine);
    for (uint32_t index = cq_ring.consumed; index != cq_ring.produced; ++index)
        std::memcpy(ring.slot(index), cq_ring.ring.slot(index), sizeof(abi::Cqe));
    ring.header().consumed = cq_ring.consumed;
    ring.header().produced = cq_ring.produced;
    ring.header().notified = cq_ring.ring.header().notified.load();
    cq_ring.ring = ring;
    cq_ring.depth = depth;
}

void CompletionQueue::notify_of_unpolled(unsigned engine) {
    if (!notify_ || header_.armed.load() == abi::Armed::no) return;
    const Ring& cq_ring = rings_[engine];
    const uint32_t fresh =
        std::min(unpolled(engine), cq_ring.produced - cq_ring.ring.header().notified);
    if (fresh > 0)
        notify_if_armed(cq_ring, cq_ring.produced - cq_ring.solicited_end < fresh,
                        cq_ring.produced);
}

abi::Cqe* CompletionQueue::claim(Ring& cq_ring) {
    if (overrun_.load(std::memory_order_relaxed)) return nullptr;
    const auto full = [&] { return cq_ring.produced - cq_ring.consumed >= cq_ring.depth.asked; };
    if (full()) cq_ring.consumed = cq_ring.ring.header().consumed.load(std::memory_order_acquire);
    if (full() && !take_spare_entry(cq_ring)) return nullptr;
    cq_ring.ring.prefetch_to_write(cq_ring.produced);
    return reinterpret_cast<abi::Cqe*>(cq_ring.ring.slot(cq_ring.produced++));
}

bool CompletionQueue::take_spare_entry(Ring& cq_ring) {
    const auto tell = [&](fmt::format_string<uint32_t&> text, uint32_t entries) {
        best_effort([&] { explain_(abi::Blame::program, fmt::format(text, entries)); });
    };
    Depth& depth = cq_ring.depth;
    if (cq_ring.produced - cq_ring.consumed < depth.granted) {
        if (!spare_explained_.exchange(true))
            tell("more completions wait in a CQ than the {} that were asked for", depth.asked);
        depth.asked = depth.granted;
        return true;
    }
    if (overrun_.exchange(true)) return false;
    tell("a CQ overran: all its {} entries were waiting to be polled", depth.granted);
    raise_(IBV_EVENT_CQ_ERR);
    return false;
}

void CompletionQueue::publish(Ring& cq_ring) {
    cq_ring.unpublished = false;
    const bool solicited = std::exchange(cq_ring.solicited, false);
    if (!notify_)
        return cq_ring.ring.header().produced.store(cq_ring.produced, std::memory_order_release);

    // A program arms and then looks, and we publish and then look, so one of us sees the other.
    // A NIC writes one entry at a time, so its event is for the first, and the rest come after it.
    notify_if_armed(cq_ring, solicited,
                    cq_ring.ring.header().produced.exchange(cq_ring.produced) + 1);
}

void CompletionQueue::notify_if_armed(const Ring& cq_ring, bool solicited, uint32_t covered) {
    const abi::Armed armed = header_.armed.load();
    const bool wanted = armed == abi::Armed::any || (armed == abi::Armed::solicited && solicited);
    if (!wanted || header_.armed.exchange(abi::Armed::no) == abi::Armed::no) return;
    cq_ring.ring.header().notified = armed == abi::Armed::any ? covered : cq_ring.solicited_end;
    notify_();
}

abi::Cqe* CompletionWriter::add(CompletionQueue& queue, const abi::Cqe& completion,
                                bool solicited) {
    CompletionQueue::Ring& cq_ring = queue.rings_[engine_];
    abi::Cqe* entry = queue.claim(cq_ring);
    if (!entry) return nullptr;
    std::memcpy(entry, &completion, offsetof(abi::Cqe, payload));
    if (completion.flags & abi::kCqeInlineScatter)
        std::memcpy(entry->payload, completion.payload, sizeof entry->payload);

    if (solicited || completion.status != IBV_WC_SUCCESS) cq_ring.solicit();
    if (!std::exchange(cq_ring.unpublished, true))
        cq_ring.next_unpublished = std::exchange(unpublished_, &cq_ring);
    return entry;
}

void CompletionWriter::revise(CompletionQueue& queue, abi::Cqe& entry, ibv_wc_status status) const {
    entry.status = status;
    entry.flags = 0;
    queue.rings_[engine_].solicit();
}

void CompletionWriter::publish() {
    for (; unpublished_; unpublished_ = unpublished_->next_unpublished)
        unpublished_->queue->publish(*unpublished_);
}

}  // namespace uroce::transport
