// Private pages that go while they are registered. A late write succeeds and harms nothing, as on
// pinned pages, and a read fails.
#include <malloc.h>
#include <sys/shm.h>

#include "rig.hpp"

namespace guest_check {
namespace {

// `lose` takes away at least the second half of the block.
void lose_block(const Nic& nic, void* block, const std::function<void(uint8_t*)>& lose) {
    auto* bytes = static_cast<uint8_t*>(block);
    const Mr region = reg_mr(nic.pd, block, kBlock);
    uint8_t* address = page_after(bytes + kBlock * 3 / 4);
    require_live_at(region.get(), address, address);
    lose(bytes);
    require_lost(region.get(), address);
}

void lose_mapping(const std::function<void(uint8_t*)>& lose) {
    lose_block(Nic(), map(kBlock), lose);
}

void after_munmap() {
    lose_mapping([](uint8_t* block) { unmap(block, kBlock); });
}

void after_mmap_over() {
    lose_mapping([](uint8_t* block) { map_over(block, kBlock); });
}

void after_mremap_over() {
    lose_mapping([](uint8_t* block) {
        mapped(::mremap(map(kBlock), kBlock, kBlock, MREMAP_MAYMOVE | MREMAP_FIXED, block));
    });
}

void after_mremap_smaller() {
    lose_mapping([](uint8_t* block) { mapped(::mremap(block, kBlock, kPage, 0)); });
}

void after_mremap_and_munmap() {
    lose_mapping([](uint8_t* block) { unmap(move_away(block, kBlock), kBlock); });
}

void after_shmat_over() {
    lose_mapping([](uint8_t* block) {
        const int segment = check(::shmget(IPC_PRIVATE, kBlock, 0600), "make a segment");
        void* attached = ::shmat(segment, block, SHM_REMAP);
        ::shmctl(segment, IPC_RMID, nullptr);
        REQUIRE(attached == block);
    });
}

// A kernel before 6.13 has no guards, and then this is MADV_DONTNEED again.
void after_guard() {
    constexpr int kInstallGuard = 102, kRemoveGuard = 103;
    lose_mapping([](uint8_t* block) {
        const bool is_guarded = ::madvise(block, kBlock, kInstallGuard) == 0;
        check(::madvise(block, kBlock, is_guarded ? kRemoveGuard : MADV_DONTNEED), "discard");
    });
}

void after_dontneed() {
    lose_mapping([](uint8_t* block) { check(::madvise(block, kBlock, MADV_DONTNEED), "discard"); });
}

void after_free() { lose_block(Nic(), std::malloc(kBlock), std::free); }

void after_realloc_smaller() {
    void* smaller = nullptr;
    lose_block(Nic(), std::malloc(kBlock),
               [&](uint8_t* block) { smaller = std::realloc(block, kPage); });
    std::free(smaller);
}

// Leaves room low in the heap, so that later small blocks don't come to lie above a large one.
void* malloc_at_heap_top() {
    ::mallopt(M_MMAP_THRESHOLD, 16 * kBlock);
    void* volatile room = std::malloc(4 * kBlock);
    static void* volatile fence;
    fence = std::malloc(kBlock);
    void* block = std::malloc(kBlock);
    REQUIRE(block > fence);
    std::free(room);
    return block;
}

void after_heap_shrinks() {
    const Nic nic;
    lose_block(nic, malloc_at_heap_top(), [](uint8_t* block) {
        const uint64_t middle = number(block + kBlock / 2);
        std::free(block);
        REQUIRE(number(::sbrk(0)) < middle);
    });
}

// It discards the pages of free blocks in the middle of the heap.
void after_malloc_trim() {
    const Nic nic;
    void* block = malloc_at_heap_top();
    void* volatile above = std::malloc(8 * kBlock);
    lose_block(nic, block, [](uint8_t* freed) {
        std::free(freed);
        REQUIRE(::malloc_trim(0) == 1);
    });
    std::free(above);
}

void after_brk() {
    const Nic nic;
    // malloc must not move the break meanwhile.
    ::mallopt(M_TRIM_THRESHOLD, -1);
    std::free(malloc_at_heap_top());
    lose_block(nic, ::sbrk(kBlock), [](uint8_t* block) {
        REQUIRE(::sbrk(0) == block + kBlock);
        check(::brk(block), "lower the break");
    });
}

void after_munmap_by_syscall() {
    lose_mapping([](uint8_t* block) { check(::syscall(SYS_munmap, block, kBlock), "unmap"); });
}

void after_raw_munmap() {
    lose_mapping([](uint8_t* block) { check(raw_syscall(SYS_munmap, block, kBlock), "unmap"); });
}

void after_raw_mmap_over() {
    lose_mapping([](uint8_t* block) {
        check(raw_syscall(SYS_mmap, block, kBlock, kReadWrite, kPrivate | MAP_FIXED, -1, 0), "map");
    });
}

void after_raw_dontneed() {
    lose_mapping([](uint8_t* block) {
        check(raw_syscall(SYS_madvise, block, kBlock, MADV_DONTNEED), "discard");
    });
}

// A thread's arena is a chain of 64 MiB heaps, and glibc unmaps the last one when it is empty.
void after_arena_goes() {
    const Nic nic;
    ::mallopt(M_MMAP_THRESHOLD, 16 * kBlock);
    std::array<void*, 80> blocks{};
    std::thread([&] { std::ranges::generate(blocks, [] { return std::malloc(kBlock); }); }).join();
    lose_block(nic, blocks.back(), [&](uint8_t*) { std::ranges::for_each(blocks, std::free); });
}

// glibc unmaps a stack that is too large for its cache.
void after_stack_goes() {
    const Nic nic;
    Mr region;
    on_stack_of(64 * kBlock, [&] {
        std::array<uint8_t, 2 * kSize> local{};
        region = reg_mr(nic.pd, local.data(), local.size());
    });
    require_lost(region.get(), page_after(region->addr));
}

// Nothing takes the place of the pages, so whoever touches their address crashes.
void after_munmap_with_no_successor() {
    const Nic nic;
    uint8_t* block = map(3 * kSize);
    const Mr region = reg_mr(nic.pd, block + kSize, kSize);
    unmap(block + kSize, kSize);
    write_in_every_way(region.get(), block + kSize);
    require_unreadable(region.get(), block + kSize);
}

void truncate_under(int sharing) {
    const Nic nic;
    const Fd file = memory_file(kBlock);
    uint8_t* block = map(kBlock, sharing, file.get());
    const Mr region = reg_mr(nic.pd, block, kBlock);
    require_live_at(region.get(), block + kSize, block + kSize);
    check(::ftruncate(file.get(), kSize), "truncate a file");
    write_in_every_way(region.get(), block + kSize);
    require_unreadable(region.get(), block + kSize);
    REQUIRE(::lseek(file.get(), 0, SEEK_END) == kSize);
    require_live_at(region.get(), block, block);
}

// The rest of the region still works. Neither a window nor new rights bring the hole back.
void around_a_hole() {
    const Nic nic;
    uint8_t* block = map(3 * kSize);
    uint8_t* hole = block + kSize;
    const Mr region = reg_mr(nic.pd, block, 3 * kSize, kAllAccess | IBV_ACCESS_MW_BIND);
    const Link link(nic.pd);
    ibv_mw* window = must(ibv_alloc_mw(nic.pd, IBV_MW_TYPE_1), "allocate a window");
    ibv_mw_bind bind{
        .send_flags = IBV_SEND_SIGNALED,
        .bind_info = {region.get(), number(block), 3 * kSize, IBV_ACCESS_REMOTE_WRITE}};
    must(ibv_bind_mw(link.server.qp, window, &bind), "bind a window");
    next_success(link.server.cq);
    unmap(hole, kSize);
    require_lost(region.get(), hole);
    for (uint8_t* rest : {block, hole + kSize}) require_live_at(region.get(), rest, rest);

    // One message with the hole in its middle.
    const auto write_across = [&](uint32_t key) {
        Bytes source = pattern(key, 3 * kSize);
        const Mr source_region = reg_mr(nic.pd, source.data(), source.size());
        REQUIRE(perform(link.client.qp, request(IBV_WR_RDMA_WRITE, {number(block), key}),
                        sge_of(source_region.get(), source.data(), 3 * kSize)) == IBV_WC_SUCCESS);
        fill(&source[kSize], Bytes(hole, hole + kSize));
        REQUIRE(holds(block, source) && is_as_reused(hole));
    };
    write_across(region->rkey);
    write_across(window->rkey);
    must(ibv_dealloc_mw(window), "free a window");
    must(ibv_rereg_mr(region.get(), IBV_REREG_MR_CHANGE_ACCESS, nullptr, nullptr, 0, kAllAccess),
         "change rights");
    require_lost(region.get(), hole);
    must(ibv_rereg_mr(region.get(), IBV_REREG_MR_CHANGE_TRANSLATION, nullptr, block, 3 * kSize, 0),
         "register anew");
    require_live_at(region.get(), hole, hole);
}

// As a registration cache does, which drops the stale region last.
void registered_again() {
    const Nic nic;
    uint8_t* block = map(kSize);
    Mr stale = reg_mr(nic.pd, block, kSize);
    map_over(block, kSize);
    Mr fresh = reg_mr(nic.pd, block, kSize);
    require_lost(stale.get(), block);
    require_live_at(fresh.get(), block, block);
    stale.reset();
    require_live_at(fresh.get(), block, block);
    unmap(block, kSize);
    require_lost(fresh.get(), block);
}

// The loss still shows after one of the contexts that registered the memory has closed.
void lose_in_two_contexts(void (*lose)(void*, size_t)) {
    uint8_t* block = map(2 * kSize);
    std::optional<Nic> first(std::in_place);
    const Nic second;
    Mr early = reg_mr(first->pd, block, 2 * kSize);
    const Mr late = reg_mr(second.pd, block, 2 * kSize);
    lose(block, kSize);
    for (const ibv_mr* region : {early.get(), late.get()}) {
        require_lost(region, block);
        require_live_at(region, block + kSize, block + kSize);
    }
    early.reset();
    first.reset();
    require_live_at(late.get(), block + kSize, block + kSize);
    lose(block + kSize, kSize);
    require_lost(late.get(), block + kSize);
}

void raw_unmap(void* at, size_t size) { check(raw_syscall(SYS_munmap, at, size), "unmap"); }

// Once the call has returned, no WRITE that was under way may reach the new pages.
void lost_under_traffic() {
    constexpr int kWrites = 8;
    const Nic nic;
    const Link link(nic.pd);
    Bytes source = pattern(1, kBlock);
    const Mr source_region = reg_mr(nic.pd, source.data(), kBlock);
    uint8_t* block = map(kBlock);
    for (int round = 0; round < 20; ++round) {
        const Mr region = reg_mr(nic.pd, block, kBlock);
        for (int write = 0; write < kWrites; ++write)
            post(link.client.qp, request(IBV_WR_RDMA_WRITE, {number(block), region->rkey}),
                 sge_of(source_region.get(), source.data(), kBlock));
        next_success(link.client.cq);
        map_over(block, kBlock);
        for (int write = 1; write < kWrites; ++write) next_success(link.client.cq);
        REQUIRE(holds(block, Bytes(kBlock)));
    }
}

// For the test to count the explanations.
void late_writes_to_two_regions() {
    const Nic nic;
    for (int count = 0; count < 2; ++count) {
        uint8_t* block = map(kSize);
        const Mr region = reg_mr(nic.pd, block, kSize);
        map_over(block, kSize);
        write_in_every_way(region.get(), block);
    }
}

// Deregistering after the free is no mistake.
void lost_and_never_used() {
    const Nic nic;
    const Mr region = reg_mr(nic.pd, std::malloc(kBlock), kBlock);
    std::free(region->addr);
    require_working(nic.pd);
}

void on_demand_follows_addresses() {
    const Nic nic;
    uint8_t* address = map(3 * kSize) + kSize;
    const Mr region = reg_mr(nic.pd, address, kSize, kAllAccess | IBV_ACCESS_ON_DEMAND);
    require_live_at(region.get(), address, address);
    unmap(address, kSize);
    Probe(region.get(), address).write(pattern(1), IBV_WC_REM_ACCESS_ERR);
    require_unreadable(region.get(), address);
    reuse(address);
    require_live_at(region.get(), address, address);

    fill(address, pattern(2));
    const uint8_t* moved = move_away(address, kSize);
    reuse(address);
    require_live_at(region.get(), address, address);
    REQUIRE(holds(moved, pattern(2)));
    check(::madvise(address, kSize, MADV_DONTNEED), "discard");
    REQUIRE(holds(address, require_live(region.get(), address, Bytes(kSize))));
}

// It is the only region of its context while its rights change.
void moved_reregistered_and_lost() {
    const Nic nic;
    uint8_t* block = map(kSize);
    const Mr region = reg_mr(nic.pd, block, kSize);
    uint8_t* moved = move_away(block, kSize);
    must(ibv_rereg_mr(region.get(), IBV_REREG_MR_CHANGE_ACCESS, nullptr, nullptr, 0, kAllAccess),
         "change rights");
    reuse(map_over(moved, kSize));
    require_lost(region.get(), block);
    REQUIRE(is_as_reused(moved));
}

}  // namespace

Table lost_memory_cases() {
    return {
        {"munmap", after_munmap},
        {"munmap-no-successor", after_munmap_with_no_successor},
        {"mmap-over", after_mmap_over},
        {"mremap-over", after_mremap_over},
        {"mremap-smaller", after_mremap_smaller},
        {"mremap-munmap", after_mremap_and_munmap},
        {"mremap-rereg-mmap-over", moved_reregistered_and_lost},
        {"shmat-over", after_shmat_over},
        {"dontneed", after_dontneed},
        {"guard", after_guard},
        {"free", after_free},
        {"realloc-smaller", after_realloc_smaller},
        {"heap-shrinks", after_heap_shrinks},
        {"malloc-trim", after_malloc_trim},
        {"brk", after_brk},
        {"syscall-munmap", after_munmap_by_syscall},
        {"raw-munmap", after_raw_munmap},
        {"raw-mmap-over", after_raw_mmap_over},
        {"raw-dontneed", after_raw_dontneed},
        {"thread-arena", after_arena_goes},
        {"thread-stack", after_stack_goes},
        {"truncate", [] { truncate_under(MAP_SHARED); }},
        {"truncate-private", [] { truncate_under(MAP_PRIVATE); }},
        {"hole", around_a_hole},
        {"registered-again", registered_again},
        {"two-contexts", [] { lose_in_two_contexts(unmap); }},
        {"raw-two-contexts", [] { lose_in_two_contexts(raw_unmap); }},
        {"lost-under-traffic", lost_under_traffic},
        {"late-writes", late_writes_to_two_regions},
        {"lost-unused", lost_and_never_used},
        {"on-demand", on_demand_follows_addresses},
    };
}

}  // namespace guest_check
