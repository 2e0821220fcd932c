// Copies between frames and programs' memory. A system call costs as much as four full frames, so
// copies are queued and made together. They take effect in the order in which they were asked for.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "dma/address_space.hpp"

namespace uroce::dma {

class Client;

// Says whose copy this is. The client alone knows what the numbers mean.
struct Tag {
    Client* client = nullptr;
    uint32_t sequence = 0;
    uint16_t position = 0;
    uint8_t purpose = 0;
    // Set by the queue if that is why the copy failed.
    bool process_has_ended = false;
};

// Whoever asks for copies: the requester or the responder of one QP.
class Client {
public:
    // None of the client's later copies in that queue were made.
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

// x86 makes stores visible in program order, also those of one block copy after those of another.
// Arm does that only across a barrier, and the kernel puts none between the pieces of a transfer.
enum class StoreOrder : uint8_t { program, weak };
#ifdef __x86_64__
inline constexpr StoreOrder kNativeStoreOrder = StoreOrder::program;
#else
inline constexpr StoreOrder kNativeStoreOrder = StoreOrder::weak;
#endif

// Whatever a request refers to must stay where it is until the queue has been run.
class Queue {
public:
    explicit Queue(StoreOrder order = kNativeStoreOrder) : order_(order) {
        failures_.reserve(kCapacity);
    }

    // Whether one more packet's copies fit, however it is scattered.
    bool has_room() const { return size_ + kMostPerPacket <= copies_.size(); }

    void read(Address from, std::span<uint8_t> to, const Tag& tag) {
        copies_[size_++] = {from,       to.data(), static_cast<uint32_t>(to.size()),
                            Kind::read, false,     tag};
    }
    void write(Address to, std::span<const uint8_t> from, const Tag& tag) {
        copies_[size_++] = {to,
                            const_cast<uint8_t*>(from.data()),
                            static_cast<uint32_t>(from.size()),
                            Kind::write,
                            false,
                            tag};
    }
    void atomic(Address word, Atomic& operation, const Tag& tag) {
        copies_[size_++] = {word, &operation, sizeof(uint64_t), Kind::atomic, false, tag};
    }
    // Makes the last word of the latest write visible only after everything before it. One block
    // copy stores its bytes in any order.
    void order_last_word();

    bool empty() const { return size_ == 0; }
    // Makes the copies. It calls no client, so a Helper may do it.
    void run();
    // Tells the clients whose copies have failed.
    void report_failures() {
        for (const Tag& tag : failures_) tag.client->copy_failed(tag);
        failures_.clear();
    }

private:
    static constexpr size_t kCapacity = 512;
    static constexpr size_t kMostPerPacket = 40;
    // Reading across this much costs less than starting a new piece.
    static constexpr size_t kWidestGap = 1024;
    static constexpr size_t kAtomicsAtOnce = 64;

    enum class Kind : uint8_t { read, write, atomic };
    struct Copy {
        Address address;
        void* local;
        uint32_t size;
        Kind kind;
        bool needs_fence;
        Tag tag;
    };

    struct Progress {
        size_t copies = 0;
        size_t bytes_of_next = 0;
    };

    // Each returns how many copies succeeded.
    size_t run_copies(std::span<const Copy> copies);
    size_t run_atomics(std::span<const Copy> copies);
    size_t run_atomic_group(std::span<const Copy> atomics);
    // In one transfer, up to a fault or to pages that are not simply there.
    Progress run_as_one_transfer(std::span<const Copy> copies);

    const StoreOrder order_;
    std::vector<Tag> failures_;
    std::array<Copy, kCapacity> copies_;
    std::array<iovec, 2 * kCapacity> local_;
    std::array<iovec, kCapacity> remote_;
    std::array<uint8_t, kWidestGap> gap_;
    size_t size_ = 0;
};

}  // namespace uroce::dma
