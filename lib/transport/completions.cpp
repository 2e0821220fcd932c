#include "transport/completions.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/best_effort.hpp"

namespace uroce::transport {

CompletionQueue::CompletionQueue(abi::CqHeader& header,
                                 const std::vector<abi::Ring>& ring_per_worker, Depth depth,
                                 std::function<void()> notify, RaiseEvent raise, Explain explain)
    : header_(header),
      notify_(std::move(notify)),
      raise_(std::move(raise)),
      explain_(std::move(explain)) {
    feeds_.reserve(ring_per_worker.size());
    for (const abi::Ring& ring : ring_per_worker)
        feeds_.push_back({.queue = this, .ring = ring, .depth = depth});
}

uint32_t CompletionQueue::unpolled(unsigned worker) const {
    const WorkerRing& feed = feeds_[worker];
    return std::min(feed.produced - feed.ring.header().consumed, feed.depth.granted);
}

void CompletionQueue::move_to(unsigned worker, abi::Ring ring, Depth depth) {
    WorkerRing& feed = feeds_[worker];
    feed.consumed = feed.produced - unpolled(worker);
    for (uint32_t index = feed.consumed; index != feed.produced; ++index)
        std::memcpy(ring.slot(index), feed.ring.slot(index), sizeof(abi::Cqe));
    ring.header().consumed = feed.consumed;
    ring.header().produced = feed.produced;
    ring.header().notified = feed.ring.header().notified.load();
    feed.ring = ring;
    feed.depth = depth;
}

void CompletionQueue::notify_of_unpolled(unsigned worker) {
    if (!notify_ || header_.armed.load() == abi::Armed::no) return;
    const WorkerRing& feed = feeds_[worker];
    const uint32_t waiting =
        std::min(unpolled(worker), feed.produced - feed.ring.header().notified);
    if (waiting > 0)
        notify_if_armed(feed, feed.produced - feed.solicited_end < waiting, feed.produced);
}

abi::Cqe* CompletionQueue::claim(WorkerRing& feed) {
    if (overrun_.load(std::memory_order_relaxed)) return nullptr;
    const auto full = [&] { return feed.produced - feed.consumed >= feed.depth.asked; };
    if (full()) feed.consumed = feed.ring.header().consumed.load(std::memory_order_acquire);
    if (full() && !take_spare_entry(feed)) return nullptr;
    feed.ring.prefetch_to_write(feed.produced);
    return reinterpret_cast<abi::Cqe*>(feed.ring.slot(feed.produced++));
}

bool CompletionQueue::take_spare_entry(WorkerRing& feed) {
    const auto tell = [&](fmt::format_string<uint32_t&> text, uint32_t entries) {
        best_effort([&] { explain_(abi::Blame::program, fmt::format(text, entries)); });
    };
    Depth& depth = feed.depth;
    if (feed.produced - feed.consumed < depth.granted) {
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

void CompletionQueue::publish(WorkerRing& feed) {
    feed.unpublished = false;
    const bool solicited = std::exchange(feed.solicited, false);
    if (!notify_)
        return feed.ring.header().produced.store(feed.produced, std::memory_order_release);

    // A program arms and then looks, and we publish and then look, so one of us sees the other.
    // A NIC writes one entry at a time, so its event is for the first, and the rest come after it.
    notify_if_armed(feed, solicited, feed.ring.header().produced.exchange(feed.produced) + 1);
}

void CompletionQueue::notify_if_armed(const WorkerRing& feed, bool solicited, uint32_t covered) {
    const abi::Armed armed = header_.armed.load();
    const bool wanted = armed == abi::Armed::any || (armed == abi::Armed::solicited && solicited);
    if (!wanted || header_.armed.exchange(abi::Armed::no) == abi::Armed::no) return;
    feed.ring.header().notified = armed == abi::Armed::any ? covered : feed.solicited_end;
    notify_();
}

abi::Cqe* CompletionBatch::add(CompletionQueue& queue, const abi::Cqe& completion, bool solicited) {
    CompletionQueue::WorkerRing& feed = queue.feeds_[worker_];
    abi::Cqe* entry = queue.claim(feed);
    if (!entry) return nullptr;
    std::memcpy(entry, &completion, offsetof(abi::Cqe, payload));
    if (completion.flags & abi::kCqeInlineScatter)
        std::memcpy(entry->payload, completion.payload, sizeof entry->payload);

    if (solicited || completion.status != IBV_WC_SUCCESS) feed.solicit();
    if (!std::exchange(feed.unpublished, true))
        feed.next_unpublished = std::exchange(unpublished_, &feed);
    return entry;
}

void CompletionBatch::revise(CompletionQueue& queue, abi::Cqe& entry, ibv_wc_status status) const {
    entry.status = status;
    entry.flags = 0;
    queue.feeds_[worker_].solicit();
}

void CompletionBatch::publish() {
    for (; unpublished_; unpublished_ = unpublished_->next_unpublished)
        unpublished_->queue->publish(*unpublished_);
}

}  // namespace uroce::transport
