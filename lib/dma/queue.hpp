// Copies between frames and programs' memory. A system call costs as much as four full frames, so
// copies are queued and made together, in order.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "dma/address_space.hpp"

namespace uroce::dma {

class Client;

// Says whose copy this is. The client alone knows what the numbers mean.
struct Tag {
    Client* client = nullptr;
    uint32_t sequence = 0;
    uint16_t position = 0;
    uint8_t purpose = 0;
};

class Client {
public:
    // Called from Queue::flush, which then skips the rest of this client's copies.
    virtual void copy_failed(const Tag& tag) = 0;

protected:
    ~Client() = default;
};

struct Atomic {
    bool compare_and_swap = false;  // otherwise fetch and add
    uint64_t compare = 0;
    uint64_t operand = 0;
    uint64_t original = 0;  // the result
};

// Whatever a call refers to must stay where it is until the next flush.
class Queue {
public:
    // Whether one more packet's copies fit, however it is scattered.
    bool has_room() const { return size_ + kMostPerPacket <= copies_.size(); }

    void read(Address from, std::span<uint8_t> to, const Tag& tag) {
        copies_[size_++] = {from, to.data(), static_cast<uint32_t>(to.size()), Kind::read, tag};
    }
    void write(Address to, std::span<const uint8_t> from, const Tag& tag) {
        copies_[size_++] = {to, const_cast<uint8_t*>(from.data()),
                            static_cast<uint32_t>(from.size()), Kind::write, tag};
    }
    void atomic(Address word, Atomic& operation, const Tag& tag) {
        copies_[size_++] = {word, &operation, sizeof(uint64_t), Kind::atomic, tag};
    }
    // Makes the final word of the latest write land after the rest of it. One block copy stores
    // its bytes in any order, and programs poll on the end of a message.
    void land_last_word_last();

    void flush();
    // Calls no client. If it returns false, the copy that failed and the rest are still queued.
    bool flush_until_failure();

    bool empty() const { return size_ == 0; }
    // This queue must be empty.
    void take_from(Queue& other);

private:
    static constexpr size_t kCapacity = 512;
    static constexpr size_t kMostPerPacket = 40;
    // Reading across this much costs less than starting a new piece.
    static constexpr size_t kWidestGap = 1024;
    static constexpr size_t kAtomicsAtOnce = 64;

    enum class Kind : uint8_t { read, write, atomic };
    struct Copy {
        Address place;
        void* local;
        uint32_t size;
        Kind kind;
        Tag tag;
    };

    struct Progress {
        size_t copies = 0;
        size_t bytes_of_next = 0;
    };

    // Each returns how many copies succeeded.
    size_t run(std::span<const Copy> copies);
    size_t run_atomics(std::span<const Copy> copies);
    size_t run_together(std::span<const Copy> atomics);
    // In one transfer, up to a fault or to pages that are not simply there.
    Progress run_in_place(std::span<const Copy> copies);

    std::array<Copy, kCapacity> copies_;
    std::array<iovec, 2 * kCapacity> local_;
    std::array<iovec, kCapacity> remote_;
    std::array<uint8_t, kWidestGap> gap_;
    size_t size_ = 0;
};

}  // namespace uroce::dma
