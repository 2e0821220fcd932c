#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <utility>

#include "addressing/path.hpp"
#include "wire/packet.hpp"

namespace uroce::transport {

// Outgoing frames, built in buffers that the caller lends. Their payloads arrive with the next
// DMA flush, and only then can they be sealed.
class FrameBatch {
public:
    static constexpr size_t kCapacity = 256;

    struct Frame {
        wire::OutgoingFrame outgoing;
        uint64_t target = 0;  // as addressing::NextHop has it
        const void* sender = nullptr;
        bool withdrawn = false;
    };

    // Frame N is built in buffer N. Each holds wire::kMaxFrameSize bytes.
    void lend(size_t index, uint8_t* buffer) { buffers_[index] = buffer; }
    void set_limit(size_t frames) { limit_ = frames; }
    // Asked to lend more when the limit is reached, so that buffers come warm from their last use.
    void set_lender(std::function<void()> lender) { lender_ = std::move(lender); }
    bool has_room() const {
        if (size_ == limit_ && lender_) lender_();
        return size_ < limit_;
    }
    uint16_t size() const { return size_; }

    // Returns where the payload goes.
    wire::MutableBytes add(const addressing::Path& path, const wire::Headers& headers,
                           size_t payload_size, const void* sender) {
        return add(path.header, *path.next_hop, headers, payload_size, sender).payload;
    }
    const wire::OutgoingFrame& add(const wire::HeaderTemplate& header,
                                   const addressing::NextHop& next_hop,
                                   const wire::Headers& headers, size_t payload_size,
                                   const void* sender) {
        Frame& frame = frames_[size_];
        header.build(frame.outgoing, {buffers_[size_], wire::kMaxFrameSize}, headers, payload_size);
        frame.target = next_hop.target.load(std::memory_order_relaxed);
        frame.sender = sender;
        frame.withdrawn = false;
        wire::store_raw(buffers_[size_], wire::Mac::from_integer(frame.target));
        bytes_ += payload_size;
        ++size_;
        return frame.outgoing;
    }

    // Takes back a frame whose payload could not be read, and its sender's later ones.
    void withdraw_from(size_t index) { withdraw(frames_[index].sender, index); }
    void withdraw(const void* sender, size_t from = 0) {
        for (size_t i = from; i < size_; ++i) frames_[i].withdrawn |= frames_[i].sender == sender;
    }

    void seal() const {
        for (const Frame& frame : frames()) frame.outgoing.append_icrc();
    }
    std::span<const Frame> frames() const { return {frames_.data(), size_}; }
    size_t payload_bytes() const { return bytes_; }
    void clear() { size_ = bytes_ = 0; }
    // Moves the frames, but not the buffers that are still unused. This batch must be empty.
    void take_from(FrameBatch& other) {
        std::ranges::copy(other.frames(), frames_.begin());
        size_ = other.size_;
        other.clear();
    }

private:
    std::array<uint8_t*, kCapacity> buffers_{};
    std::array<Frame, kCapacity> frames_;
    size_t size_ = 0;
    size_t limit_ = 0;
    size_t bytes_ = 0;
    std::function<void()> lender_;
};

}  // namespace uroce::transport
