// The memory that a context shares with the workers. Queues are carved from a few large files,
// because a process can have only about 65,000 mappings.
#pragma once

#include <map>
#include <vector>

#include "abi/rings.hpp"
#include "base/fd.hpp"
#include "base/mapping.hpp"
#include "objects/account.hpp"

namespace uroce::objects {

class Arena {
public:
    // Address space only: a page takes memory once it is touched.
    static constexpr uint64_t kMaxSize = 64ULL << 30;

    // Starts out as zeroes, and must not outlive its arena.
    class Block {
    public:
        Block() = default;
        Block(Arena& arena, size_t size);
        Block(Block&& other) noexcept { *this = std::move(other); }
        Block& operator=(Block&& other) noexcept;
        ~Block();

        uint8_t* data() const { return arena_->address(location_); }
        abi::Location location() const { return location_; }

    private:
        Arena* arena_ = nullptr;
        abi::Location location_{};
        size_t size_ = 0;
    };

    struct Chunk {
        Fd file;
        Mapping mapping;
        Account::Claim descriptor;
    };

    explicit Arena(Account& account) : account_(account) {}
    const Chunk& chunk(uint32_t index) const;
    // From now on freed blocks keep their contents. A program may still poll its queues after its
    // context has ended.
    void freeze() { frozen_ = true; }

private:
    uint8_t* address(abi::Location place) const {
        return chunks_[place.chunk].mapping.data() + place.offset;
    }
    abi::Location take(size_t size);
    void give_back(abi::Location place, size_t size);
    void grow(size_t least);

    Account& account_;
    bool frozen_ = false;
    std::vector<Chunk> chunks_;
    size_t used_of_last_ = 0;
    uint64_t total_ = 0;
    std::map<size_t, std::vector<abi::Location>> free_by_size_;
};

// A ring of at least `entries` slots, or none for 0.
struct SharedRing {
    SharedRing() = default;
    SharedRing(Arena& arena, uint32_t entries, uint32_t stride);
    abi::Ring view() const {
        return layout.capacity ? abi::Ring(block.data(), layout) : abi::Ring();
    }

    abi::RingLayout layout{};
    Arena::Block block;
};

}  // namespace uroce::objects
