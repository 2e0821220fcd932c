#include "objects/arena.hpp"

#include <fcntl.h>

#include <algorithm>
#include <bit>

#include "base/round_up.hpp"

namespace uroce::objects {
namespace {

constexpr size_t kFirstChunkSize = 4 << 20;
constexpr size_t kPageSize = 4096;
// A block of this size or more is whole pages, which go back to the kernel when it is freed.
constexpr size_t kLargeSize = 16 * kPageSize;

// Four sizes for each power of two, so that a freed block soon fits another request.
size_t size_class(size_t size) {
    return round_up(size, std::max(std::bit_floor(size) / 4, abi::kCacheLine));
}

}  // namespace

Arena::Block::Block(Arena& arena, size_t size) : size_(size_class(size)) {
    location_ = arena.take(size_);
    arena_ = &arena;
}

Arena::Block& Arena::Block::operator=(Block&& other) noexcept {
    std::swap(arena_, other.arena_);
    std::swap(location_, other.location_);
    std::swap(size_, other.size_);
    return *this;
}

Arena::Block::~Block() {
    if (arena_) arena_->give_back(location_, size_);
}

const Arena::Chunk& Arena::chunk(uint32_t index) const {
    if (index >= chunks_.size()) fail(EINVAL, "the context has no chunk {}", index);
    return chunks_[index];
}

abi::Location Arena::take(size_t size) {
    if (auto& free = free_by_size_[size]; !free.empty()) {
        const abi::Location place = free.back();
        free.pop_back();
        if (size < kLargeSize) std::memset(address(place), 0, size);
        return place;
    }
    if (size >= kLargeSize) used_of_last_ = round_up(used_of_last_, kPageSize);
    if (chunks_.empty() || used_of_last_ + size > chunks_.back().mapping.size()) grow(size);
    used_of_last_ += size;
    return {static_cast<uint32_t>(chunks_.size() - 1), used_of_last_ - size};
}

void Arena::give_back(abi::Location place, size_t size) {
    if (frozen_) return;
    if (size >= kLargeSize)
        ::fallocate(chunks_[place.chunk].file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                    place.offset, size);
    free_by_size_[size].push_back(place);
}

void Arena::grow(size_t least) {
    const size_t size = std::max({std::bit_ceil(least), total_, kFirstChunkSize});
    if (total_ + size > kMaxSize || chunks_.size() == abi::kMaxChunks)
        fail(ENOMEM, "the context's queues would take more than {} GiB", kMaxSize >> 30);
    Account::Claim descriptor = account_.claim_descriptors(1);
    Fd file = make_shared_memory("uroce-queues", size);
    Mapping mapping(file.get(), size);
    chunks_.push_back({std::move(file), std::move(mapping), std::move(descriptor)});
    used_of_last_ = 0;
    total_ += size;
}

SharedRing::SharedRing(Arena& arena, uint32_t entries, uint32_t stride) {
    if (entries == 0) return;
    layout = {.capacity = std::bit_ceil(entries), .stride = stride};
    block = Arena::Block(arena, layout.size());
    layout.location = block.location();
}

}  // namespace uroce::objects
