#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <utility>

#include "addressing/path.hpp"
#include "wire/packet.hpp"

namespace uroce::transport {

// The frames that an engine has built. Each has its headers at once. Its payload comes by DMA, and
// its ICRC after that.
class BuiltFrames {
public:
    static constexpr size_t kCapacity = 256;
    // Buffers that are allocated at once: few, so that they are still cached from their last use.
    static constexpr size_t kMostSpares = 8;

    // Room for wire::kMaxFrameSize bytes, and whatever its allocator knows it by.
    struct Buffer {
        uint8_t* bytes;
        void* handle;
    };
    // Fills as many of the buffers as it can, and returns how many.
    using Allocate = std::function<size_t(std::span<Buffer>)>;

    struct Frame {
        wire::OutgoingFrame outgoing;
        void* handle = nullptr;
        uint64_t target = 0;  // as addressing::NextHop has it
        const void* sender = nullptr;
        bool withdrawn = false;
    };

    explicit BuiltFrames(Allocate allocate) : allocate_(std::move(allocate)) {}

    // Whether one more frame can be added.
    bool make_room() {
        if (size_ == kCapacity) return false;
        if (spare_count_ == 0) spare_count_ = allocate_(spares_);
        return spare_count_ > 0;
    }
    uint16_t size() const { return size_; }

    const wire::OutgoingFrame& add(const wire::HeaderTemplate& header,
                                   const addressing::NextHop& next_hop,
                                   const wire::Headers& headers, size_t payload_size,
                                   const void* sender) {
        const Buffer& buffer = spares_[--spare_count_];
        Frame& frame = frames_[size_++];
        header.build(frame.outgoing, {buffer.bytes, wire::kMaxFrameSize}, headers, payload_size);
        frame.handle = buffer.handle;
        frame.target = next_hop.target.load(std::memory_order_relaxed);
        frame.sender = sender;
        frame.withdrawn = false;
        wire::store_raw(buffer.bytes, wire::Mac::from_integer(frame.target));
        payload_bytes_ += payload_size;
        return frame.outgoing;
    }

    // Takes back a frame whose payload could not be read, and its sender's later ones.
    void withdraw_from(size_t index) {
        const void* sender = frames_[index].sender;
        for (size_t i = index; i < size_; ++i) frames_[i].withdrawn |= frames_[i].sender == sender;
    }

    const Frame& operator[](size_t index) const { return frames_[index]; }
    std::span<const Frame> frames() const { return {frames_.data(), size_}; }
    size_t payload_bytes() const { return payload_bytes_; }
    // Once the caller has taken over the frames' buffers.
    void clear() { size_ = payload_bytes_ = 0; }
    // Gives up the buffers that hold no frame yet.
    std::span<const Buffer> take_spares() {
        return {spares_.data(), std::exchange(spare_count_, 0)};
    }

private:
    std::array<Frame, kCapacity> frames_;
    size_t size_ = 0;
    size_t payload_bytes_ = 0;
    std::array<Buffer, kMostSpares> spares_{};
    size_t spare_count_ = 0;
    Allocate allocate_;
};

}  // namespace uroce::transport
