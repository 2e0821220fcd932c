// Shared pages outlive the mapping through which they were registered.
#include <sys/shm.h>

#include "rig.hpp"

namespace guest_check {
namespace {

// Two mappings of the same kBlock bytes.
struct Twins {
    uint8_t* registered;
    uint8_t* other;
};

Twins twins_of(const Fd& file) {
    return {map(kBlock, MAP_SHARED, file.get()), map(kBlock, MAP_SHARED, file.get())};
}

Twins anonymous_twins() {
    uint8_t* first = map(kBlock, MAP_SHARED | MAP_ANONYMOUS);
    return {first, mapped(::mremap(first, 0, kBlock, MREMAP_MAYMOVE))};
}

Twins system_v_twins() {
    const int segment = check(::shmget(IPC_PRIVATE, kBlock, 0600), "make a segment");
    const Twins twins{mapped(::shmat(segment, nullptr, 0)), mapped(::shmat(segment, nullptr, 0))};
    check(::shmctl(segment, IPC_RMID, nullptr), "remove a segment");
    return twins;
}

void unmap_block(uint8_t* block) { unmap(block, kBlock); }

void outlive_mapping(const std::function<Twins()>& make, void (*detach)(uint8_t*) = unmap_block) {
    const Nic nic;
    const auto [block, other] = make();
    uint8_t* address = block + kSize;
    const Mr region = reg_mr(nic.pd, address, 2 * kSize);
    const auto require_shared = [&, view = other + kSize] {
        require_live_at(region.get(), address, view);
    };
    require_shared();
    check(::madvise(block, kBlock, MADV_DONTNEED), "discard");
    require_shared();
    protect(block, kBlock, PROT_NONE);
    require_shared();
    detach(block);
    reuse(address);
    require_shared();

    // Now the region alone keeps the pages.
    fill(other + kSize, pattern(2));
    detach(other);
    require_live(region.get(), address, pattern(2));
    REQUIRE(is_as_reused(address));
}

void open_file_outlives() {
    const Fd file = memory_file(kBlock);
    outlive_mapping([&] { return twins_of(file); });
}

void closed_file_outlives() {
    outlive_mapping([] { return twins_of(memory_file(kBlock)); });
}

void segment_outlives() {
    outlive_mapping(system_v_twins, [](uint8_t* block) { check(::shmdt(block), "detach"); });
}

void mapped_again_in_place() {
    const Nic nic;
    const Fd file = memory_file(kSize);
    uint8_t* block = map(kSize, MAP_SHARED, file.get());
    const Mr region = reg_mr(nic.pd, block, kSize);
    map(kSize, MAP_SHARED | MAP_FIXED, file.get(), block);
    require_live_at(region.get(), block, block);
}

// A region may span mappings of both kinds.
void half_shared() {
    const Nic nic;
    const Fd file = memory_file(kSize);
    uint8_t* block = map(2 * kSize);
    map(kSize, MAP_SHARED | MAP_FIXED, file.get(), block + kSize);
    uint8_t* view = map(kSize, MAP_SHARED, file.get());
    const Mr region = reg_mr(nic.pd, block, 2 * kSize);
    require_live_at(region.get(), block + kPage, block + kPage);
    map_over(block, 2 * kSize);
    require_lost(region.get(), block);
    require_live_at(region.get(), block + kSize, view);
}

// The program makes a hole, registers other memory, and then fills the hole.
void hole_is_left_free() {
    const Nic nic;
    uint8_t* block = map(kBlock, MAP_SHARED | MAP_ANONYMOUS);
    uint8_t* hole = map(kBlock);
    unmap(hole, kBlock);
    const Mr region = reg_mr(nic.pd, block, kBlock);
    reuse(map(kBlock, kPrivate | MAP_FIXED_NOREPLACE, -1, hole));
    require_live_at(region.get(), block, block);
    REQUIRE(is_as_reused(hole));
}

}  // namespace

Table shared_memory_cases() {
    return {
        {"shared-memfd", open_file_outlives},
        {"shared-closed-memfd", closed_file_outlives},
        {"shared-anonymous", [] { outlive_mapping(anonymous_twins); }},
        {"shared-system-v", segment_outlives},
        {"shared-mapped-again", mapped_again_in_place},
        {"shared-beside-hole", hole_is_left_free},
        {"half-shared", half_shared},
    };
}

}  // namespace guest_check
