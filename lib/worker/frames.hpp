// Owners of mbufs. This header keeps DPDK's own out of the control plane.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>

#include "wire/bytes.hpp"

struct rte_mbuf;
struct rte_mempool;
struct rte_ring;

namespace uroce::worker {

class FramePool {
public:
    explicit FramePool(unsigned frames);
    rte_mempool* get() const { return pool_.get(); }

    // Takes all or none.
    bool allocate(std::span<rte_mbuf*> frames) const;
    // Null if the pool is empty.
    rte_mbuf* copy(wire::Bytes frame) const;

private:
    std::unique_ptr<rte_mempool, void (*)(rte_mempool*)> pool_;
};

void free_frames(std::span<rte_mbuf*> frames);
inline void free_frame(rte_mbuf* frame) { free_frames({&frame, 1}); }

// Carries frames from any number of threads to one.
class FrameRing {
public:
    explicit FrameRing(unsigned capacity);
    FrameRing(const FrameRing&) = delete;
    ~FrameRing();

    // Takes the frame only if it returns true.
    bool push(rte_mbuf* frame);
    size_t pop(std::span<rte_mbuf*> frames);
    bool empty() const;

private:
    rte_ring* ring_;
};

// Frames that wait on one thread.
class alignas(64) FrameQueue {
public:
    FrameQueue() = default;
    FrameQueue(const FrameQueue&) = delete;
    ~FrameQueue() {
        while (size() > 0) free_frame(take());
    }

    size_t size() const { return tail_ - head_; }
    bool push(rte_mbuf* frame) {
        if (size() == frames_.size()) return false;
        frames_[tail_++ % frames_.size()] = frame;
        return true;
    }
    // The oldest is 0.
    rte_mbuf* operator[](size_t age) const { return frames_[(head_ + age) % frames_.size()]; }
    // The oldest frames, though not always all of them.
    std::span<rte_mbuf*> front() {
        const size_t start = head_ % frames_.size();
        return {&frames_[start], std::min(size(), frames_.size() - start)};
    }
    void pop(size_t count) {
        head_ += count;
        if (head_ == tail_) head_ = tail_ = 0;
    }
    rte_mbuf* take() {
        rte_mbuf* frame = (*this)[0];
        pop(1);
        return frame;
    }

private:
    std::array<rte_mbuf*, 2048> frames_{};
    size_t head_ = 0;
    size_t tail_ = 0;
};

wire::Bytes contents(const rte_mbuf* frame);

}  // namespace uroce::worker
