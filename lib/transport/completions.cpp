#include "transport/completions.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

namespace uroce::transport {

CompletionQueue::CompletionQueue(abi::CqHeader& header,
                                 const std::vector<abi::Ring>& ring_per_worker,
                                 std::function<void()> notify, RaiseEvent raise)
    : header_(header), notify_(std::move(notify)), raise_(std::move(raise)) {
    feeds_.reserve(ring_per_worker.size());
    for (const abi::Ring& ring : ring_per_worker) feeds_.push_back({.queue = this, .ring = ring});
}

uint32_t CompletionQueue::unpolled(unsigned worker) const {
    const Feed& feed = feeds_[worker];
    return std::min(feed.produced - feed.ring.header().consumed, feed.ring.capacity());
}

void CompletionQueue::move_to(unsigned worker, abi::Ring ring) {
    Feed& feed = feeds_[worker];
    feed.consumed = feed.produced - unpolled(worker);
    for (uint32_t index = feed.consumed; index != feed.produced; ++index)
        std::memcpy(ring.slot(index), feed.ring.slot(index), sizeof(abi::Cqe));
    ring.header().consumed = feed.consumed;
    ring.header().produced = feed.produced;
    feed.ring = ring;
}

abi::Cqe* CompletionQueue::claim(Feed& feed) {
    if (overrun_.load(std::memory_order_relaxed)) return nullptr;
    const auto full = [&] { return feed.produced - feed.consumed >= feed.ring.capacity(); };
    if (full()) feed.consumed = feed.ring.header().consumed.load(std::memory_order_acquire);
    feed.ring.prefetch_to_write(feed.produced);
    if (!full()) return reinterpret_cast<abi::Cqe*>(feed.ring.slot(feed.produced++));
    if (!overrun_.exchange(true)) raise_(IBV_EVENT_CQ_ERR);
    return nullptr;
}

void CompletionQueue::publish(Feed& feed) {
    feed.unpublished = false;
    const bool solicited = std::exchange(feed.solicited, false);
    if (!notify_)
        return feed.ring.header().produced.store(feed.produced, std::memory_order_release);

    // A program arms and then polls, and we publish and then look, so one of us sees the other.
    feed.ring.header().produced.store(feed.produced);
    const abi::Armed armed = header_.armed.load();
    const bool wanted = armed == abi::Armed::any || (armed == abi::Armed::solicited && solicited);
    if (wanted && header_.armed.exchange(abi::Armed::no) != abi::Armed::no) notify_();
}

abi::Cqe* CompletionBatch::add(CompletionQueue& queue, const abi::Cqe& completion, bool solicited) {
    CompletionQueue::Feed& feed = queue.feeds_[worker_];
    abi::Cqe* entry = queue.claim(feed);
    if (!entry) return nullptr;
    std::memcpy(entry, &completion, offsetof(abi::Cqe, payload));
    if (completion.flags & abi::kCqeCarriesPayload)
        std::memcpy(entry->payload, completion.payload, sizeof entry->payload);

    feed.solicited |= solicited || completion.status != IBV_WC_SUCCESS;
    if (!std::exchange(feed.unpublished, true))
        feed.next_unpublished = std::exchange(unpublished_, &feed);
    return entry;
}

void CompletionBatch::revise(CompletionQueue& queue, abi::Cqe& entry, ibv_wc_status status) const {
    entry.status = status;
    entry.flags = 0;
    queue.feeds_[worker_].solicited = true;
}

void CompletionBatch::publish() {
    for (; unpublished_; unpublished_ = unpublished_->next_unpublished)
        unpublished_->queue->publish(*unpublished_);
}

}  // namespace uroce::transport
