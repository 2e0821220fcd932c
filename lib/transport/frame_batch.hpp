#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "addressing/path.hpp"
#include "wire/packet.hpp"

namespace uroce::transport {

// Outgoing frames, built in buffers that the caller lends. Their payloads arrive with the next
// DMA flush, and only then can they be sealed.
class FrameBatch {
public:
    static constexpr size_t kCapacity = 128;

    struct Frame {
        wire::Draft draft;
        uint64_t target = 0;  // as addressing::NextHop has it
        const void* sender = nullptr;
        bool withdrawn = false;
    };

    // Frame N is built in buffer N. Each holds wire::kMaxFrameSize bytes.
    void lend(size_t index, uint8_t* buffer) { buffers_[index] = buffer; }
    void set_limit(size_t frames) { limit_ = frames; }
    bool has_room() const { return size_ < limit_; }
    uint16_t size() const { return size_; }

    // Returns where the payload goes.
    wire::MutableBytes add(const addressing::Path& path, const wire::Headers& headers,
                           size_t payload_size, const void* sender) {
        return add(path.header, *path.next_hop, headers, payload_size, sender).payload;
    }
    const wire::Draft& add(const wire::HeaderTemplate& header, const addressing::NextHop& next_hop,
                           const wire::Headers& headers, size_t payload_size, const void* sender) {
        Frame& frame = frames_[size_];
        frame = {header.build({buffers_[size_], wire::kMaxFrameSize}, headers, payload_size),
                 next_hop.target.load(std::memory_order_relaxed), sender};
        wire::store_raw(buffers_[size_], wire::Mac::from_integer(frame.target));
        ++size_;
        return frame.draft;
    }

    // Takes back a frame whose payload could not be read, and its sender's later ones.
    void withdraw_from(size_t index) {
        for (size_t i = index; i < size_; ++i)
            frames_[i].withdrawn |= frames_[i].sender == frames_[index].sender;
    }

    std::span<const Frame> frames() const { return {frames_.data(), size_}; }
    void clear() { size_ = 0; }

private:
    std::array<uint8_t*, kCapacity> buffers_{};
    std::array<Frame, kCapacity> frames_;
    size_t size_ = 0;
    size_t limit_ = 0;
};

}  // namespace uroce::transport
