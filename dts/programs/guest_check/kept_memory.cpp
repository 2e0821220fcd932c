// What a program may do to private memory without disturbing its pinned pages.
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <malloc.h>
#include <sys/ioctl.h>

#include "rig.hpp"

namespace guest_check {
namespace {

// Only the middle of the mapping is registered if `margin` is not 0. `relocate` returns the
// mapping's new address.
void follow_move(uint8_t* block, size_t margin, const std::function<uint8_t*(uint8_t*)>& relocate) {
    const Nic nic;
    const Mr region = reg_mr(nic.pd, block + margin, kBlock - 2 * margin);
    uint8_t* address = page_after(block + kBlock / 2);
    fill(address, pattern(1));
    const uint8_t* moved = relocate(block);
    REQUIRE(moved && moved != block);
    reuse(address);
    REQUIRE(holds(moved + (address - block), require_live(region.get(), address, pattern(1))));
    REQUIRE(is_as_reused(address));
}

uint8_t* move_block(uint8_t* block) { return move_away(block, kBlock); }

uint8_t* move_block_twice(uint8_t* block) {
    uint8_t* second_place = map(kBlock);
    return mapped(
        ::mremap(move_block(block), kBlock, kBlock, MREMAP_MAYMOVE | MREMAP_FIXED, second_place));
}

uint8_t* grow_block(uint8_t* block) { return move_away(block, kBlock, 4 * kBlock); }

uint8_t* move_block_past_libc(uint8_t* block) {
    return mapped(reinterpret_cast<void*>(raw_syscall(SYS_mremap, block, kBlock, kBlock,
                                                      MREMAP_MAYMOVE | MREMAP_FIXED, map(kBlock))));
}

// The kernel joins the new pages to the old mapping, so the two can grow as one.
uint8_t* renew_end_and_grow(uint8_t* block) {
    map_over(block + kBlock - kPage, kPage);
    return grow_block(block);
}

uint8_t* renew_start_and_move(uint8_t* block) { return move_block(map_over(block, kPage)); }

// No gap in the address space has room for it to grow in place.
uint8_t* realloc_block(uint8_t* block) {
    return static_cast<uint8_t*>(std::realloc(block, 1024 * kBlock));
}

uint8_t* malloc_block() { return static_cast<uint8_t*>(std::malloc(kBlock)); }

void grown_in_place() {
    const Nic nic;
    uint8_t* block = map(2 * kBlock);
    const Mr region = reg_mr(nic.pd, block + kSize, kSize);
    unmap(block + kBlock, kBlock);
    REQUIRE(::mremap(block, kBlock, 2 * kBlock, 0) == block);
    require_live_at(region.get(), block + kSize, block + kSize);
}

// One message then goes to two places.
void half_moved() {
    const Nic nic;
    uint8_t* block = map(kSize);
    const Mr region = reg_mr(nic.pd, block, kSize);
    const uint8_t* second_page = move_away(block + kPage, kPage);
    const Bytes after = require_live(region.get(), block, Bytes(kSize));
    REQUIRE(std::equal(block, block + kPage, &after[0]));
    REQUIRE(std::equal(second_page, second_page + kPage, &after[kPage]));
}

void moved_in_two_contexts() {
    const Nic first, second;
    uint8_t* block = map(kSize);
    const Mr regions[] = {reg_mr(first.pd, block, kSize), reg_mr(second.pd, block, kSize)};
    uint8_t* moved = move_away(block, kSize);
    for (const Mr& region : regions) require_live_at(region.get(), block, moved);
}

void protected_as(int rights) {
    const Nic nic;
    uint8_t* block = map(kSize);
    fill(block, pattern(1));
    const Mr region = reg_mr(nic.pd, block, kSize);
    protect(block, kSize, rights);
    const Bytes after = require_live(region.get(), block, pattern(1));
    protect(block, kSize, PROT_READ);
    REQUIRE(holds(block, after));
}

// A key binds the processor, and not the NIC. Without keys the pages stay as they are.
void behind_a_protection_key() {
    const Nic nic;
    uint8_t* block = map(kSize);
    fill(block, pattern(1));
    const int key = ::pkey_alloc(0, 0);
    check(::pkey_mprotect(block, kSize, kReadWrite, key), "give memory a key");
    const Mr region = reg_mr(nic.pd, block, kSize);
    if (key >= 0) check(::pkey_set(key, PKEY_DISABLE_ACCESS), "take away a key's rights");
    REQUIRE(Probe(region.get(), block).send(8) == pattern(1, 8));
}

// The kernel reclaims no pinned page, even when it is told to.
void lazily_freed() {
    const Nic nic;
    uint8_t* block = map(kSize);
    fill(block, pattern(1));
    const Mr region = reg_mr(nic.pd, block, kSize);
    for (const int advice : {MADV_FREE, MADV_PAGEOUT})
        check(::madvise(block, kSize, advice), "advise");
    REQUIRE(holds(block, require_live(region.get(), block, pattern(1))));
}

void after_failed_calls() {
    const Nic nic;
    uint8_t* block = map(2 * kSize);
    const Mr region = reg_mr(nic.pd, block, kSize);
    REQUIRE(::mmap(block, kSize, kReadWrite, MAP_SHARED | MAP_FIXED, -1, 0) == MAP_FAILED &&
            errno == EBADF);
    REQUIRE(::mmap(block, kSize, kReadWrite, kPrivate | MAP_FIXED_NOREPLACE, -1, 0) == MAP_FAILED &&
            errno == EEXIST);
    REQUIRE(::munmap(block + 1, kSize) == -1 && errno == EINVAL);
    REQUIRE(::munmap(block, SIZE_MAX / 2) == -1 && errno == EINVAL);
    REQUIRE(::madvise(block + 1, kSize, MADV_DONTNEED) == -1 && errno == EINVAL);
    REQUIRE(::mremap(block, kSize, 2 * kSize, 0) == MAP_FAILED && errno == ENOMEM);
    REQUIRE(::mremap(map(kSize), kSize, kSize, MREMAP_FIXED, block) == MAP_FAILED &&
            errno == EINVAL);
    check(::mlock(block, kSize), "lock memory");
    REQUIRE(::madvise(block, kSize, MADV_DONTNEED) == -1 && errno == EINVAL);
    require_live_at(region.get(), block, block);

    uint8_t* allocated = malloc_block();
    const Mr allocated_region = reg_mr(nic.pd, allocated, kBlock);
    REQUIRE(std::realloc(allocated, SIZE_MAX / 4) == nullptr);
    auto* kept = static_cast<uint8_t*>(allocated_region->addr);
    require_live_at(allocated_region.get(), kept, kept);
}

// `disturb` runs again and again on another thread, and returns the block's new address.
void under_traffic(uint8_t* (*disturb)(uint8_t*)) {
    const Nic nic;
    uint8_t* const block = map(kBlock);
    const Mr region = reg_mr(nic.pd, block, kBlock);
    uint8_t* view = block;
    Background disturber([&] {
        view = disturb(view);
        std::this_thread::sleep_for(50us);
    });
    Bytes after(kSize);
    for (int round = 0; round < 10; ++round) after = require_live(region.get(), block, after);
    disturber.finish();
    REQUIRE(holds(view, after));
}

uint8_t* protect_briefly(uint8_t* block) {
    protect(block, kBlock, PROT_NONE);
    std::this_thread::sleep_for(50us);
    protect(block, kBlock, kReadWrite);
    return block;
}

// A registration cache rounds out to pages, and so covers blocks that come and go.
void neighbors_freed() {
    constexpr size_t kSmall = 1024;
    const Nic nic;
    // Every bit is set, so that no block looks like glibc's to one who peeks before it.
    const Bytes ones(kSmall, 0xff);
    const auto allocate = [&] {
        auto* block = static_cast<uint8_t*>(std::malloc(kSmall));
        fill(block, ones);
        return block;
    };
    std::array<uint8_t*, 64> blocks{};
    std::ranges::generate(blocks, allocate);
    int reused = 0;
    for (uint8_t*& block : blocks) {
        const uint64_t address = number(block);
        uint8_t* first_page = page_after(block) - kPage;
        const Mr region = reg_mr(nic.pd, first_page, page_after(block + kSmall - 1) - first_page);
        std::free(block);
        block = allocate();
        if (number(block) != address) continue;
        ++reused;
        Probe probe(region.get(), block);
        probe.write(pattern(1, kSmall));
        REQUIRE(holds(block, pattern(1, kSmall)) && probe.send(kSmall) == pattern(1, kSmall));
        fill(block, ones);
    }
    std::ranges::for_each(blocks, std::free);
    REQUIRE(reused > 0);
}

// One thread's new block often has the address that another is just giving up.
void addresses_reused_among_threads() {
    const Nic nic;
    ::mallopt(M_MMAP_THRESHOLD, kBlock / 2);
    const auto churn = [&] {
        const Link link(nic.pd);
        const Buffer target(nic.pd, 0);
        for (uint32_t round = 0; round < 100; ++round) {
            uint8_t* block = malloc_block();
            fill(block, pattern(round));
            const Mr region = reg_mr(nic.pd, block, kBlock);
            REQUIRE(perform(link.client.qp, request(IBV_WR_RDMA_WRITE, target.remote()),
                            sge_of(region.get(), block)) == IBV_WC_SUCCESS);
            REQUIRE(target.bytes == pattern(round));
            std::free(round % 2 ? block : std::realloc(block, 2 * kBlock));
        }
    };
    std::future<void> threads[3];
    for (std::future<void>& thread : threads) thread = std::async(std::launch::async, churn);
    for (std::future<void>& thread : threads) thread.get();
}

// Other threads map, move and unmap the address that a region has only just left.
void moved_among_threads() {
    const Nic nic;
    const auto churn = [] {
        unmap(move_away(map(kSize), kSize), kSize);
        std::this_thread::sleep_for(1us);
    };
    Background first(churn), second(churn);
    const Link link(nic.pd);
    const Buffer source(nic.pd, 1);
    for (int round = 0; round < 2000; ++round) {
        uint8_t* block = map(kSize);
        const Mr region = reg_mr(nic.pd, block, kSize);
        uint8_t* moved = move_away(block, kSize);
        REQUIRE(perform(link.client.qp, request(IBV_WR_RDMA_WRITE, {number(block), region->rkey}),
                        source.sge()) == IBV_WC_SUCCESS);
        REQUIRE(holds(moved, source.bytes));
        unmap(moved, kSize);
    }
    first.finish();
    second.finish();
}

// What a child does to its copy is no loss to the parent, nor the other way round.
void unmapped_in_a_child() {
    const Nic nic;
    uint8_t* block = map(kSize);
    const Mr region = reg_mr(nic.pd, block, kSize);
    REQUIRE(succeeds(in_child([&] { unmap(block, kSize); })));
    REQUIRE(succeeds(in_child([&] { move_away(block, kSize); })));
    REQUIRE(succeeds(in_child([&] {
        const Nic own;
        const Mr copy = reg_mr(own.pd, block, kSize);
        require_live_at(copy.get(), block, block);
        unmap(block, kSize);
        require_lost(copy.get(), block);
    })));
    REQUIRE(holds(block, require_live(region.get(), block, Bytes(kSize))));
}

Fd open_userfaultfd() {
    Fd faults(check(::syscall(SYS_userfaultfd, UFFD_USER_MODE_ONLY), "open a userfaultfd"));
    uffdio_api api{.api = UFFD_API};
    check(::ioctl(faults.get(), UFFDIO_API, &api), "set up a userfaultfd");
    return faults;
}

// As libfabric's registration cache may. A mapping takes only one userfaultfd.
void with_own_userfaultfd() {
    const Nic nic;
    const Fd faults = open_userfaultfd();
    for (const bool region_first : {true, false}) {
        uint8_t* block = map(kSize, kPrivate | MAP_POPULATE);
        Mr region = region_first ? reg_mr(nic.pd, block, kSize) : nullptr;
        uffdio_register watch{.range = {number(block), kSize},
                              .mode = UFFDIO_REGISTER_MODE_MISSING};
        check(::ioctl(faults.get(), UFFDIO_REGISTER, &watch), "register with a userfaultfd");
        if (!region) region = reg_mr(nic.pd, block, kSize);
        require_live_at(region.get(), block, block);
        unmap(block, kSize);
        require_lost(region.get(), block);
    }
}

// The pages only share a mapping with a region that has gone.
void own_userfaultfd_beside_region() {
    const Nic nic;
    const Fd faults = open_userfaultfd();
    const auto pages_beside_region = [&] {
        uint8_t* block = map(kBlock);
        reg_mr(nic.pd, block, kPage).reset();
        return uffdio_range{number(block + kBlock / 2), kPage};
    };
    uffdio_range range = pages_beside_region();
    check(::ioctl(faults.get(), UFFDIO_UNREGISTER, &range), "unregister from a userfaultfd");
    uffdio_register watch{.range = pages_beside_region(), .mode = UFFDIO_REGISTER_MODE_MISSING};
    check(::syscall(SYS_ioctl, faults.get(), UFFDIO_REGISTER, &watch),
          "register with a userfaultfd");
}

// libfabric and UCX patch the functions that dlsym finds, to see malloc's own calls too.
void dlsym_finds_libc() {
    require_working(Nic().pd);
    for (const char* name : {"mmap", "munmap", "mremap", "madvise", "shmat", "shmdt", "brk"}) {
        Dl_info found{};
        REQUIRE(::dladdr(::dlsym(RTLD_DEFAULT, name), &found));
        if (!std::string_view(found.dli_fname).ends_with("/libc.so.6"))
            uroce::fail(EPROTO, "dlsym finds {} in {}", name, found.dli_fname);
    }
}

// Linux refuses only a span of no pages.
void empty_region() {
    const Nic nic;
    uint8_t* page = map(kPage);
    const Mr region = reg_mr(nic.pd, page + 24, 0);
    REQUIRE(region->length == 0);
    Probe(region.get(), page + 24).write(pattern(1, 1), IBV_WC_REM_ACCESS_ERR);
    REQUIRE(!ibv_reg_mr(nic.pd, page, 0, kAllAccess) && errno == EINVAL);
}

// A private mapping of a file that holds pattern(1). Only its first kSize bytes can be read.
uint8_t* map_start_of_file() {
    const Fd file = memory_file(kBlock);
    REQUIRE(::write(file.get(), pattern(1).data(), kSize) == kSize);
    uint8_t* block = mapped(::mmap(nullptr, kBlock, PROT_NONE, MAP_PRIVATE, file.get(), 0));
    protect(block, kSize, PROT_READ);
    return block;
}

// The pinned pages are the file's own, and the program finds the same ones there afterwards.
void file_discarded() {
    const Nic nic;
    uint8_t* block = map_start_of_file();
    const Mr region = reg_mr(nic.pd, block, kSize, IBV_ACCESS_REMOTE_READ);
    check(::madvise(block, kSize, MADV_DONTNEED), "discard");
    REQUIRE(Probe(region.get(), block).read(kSize) == pattern(1));
}

// The kernel joins the parts that have the same rights, so they can grow as one.
void file_joined_and_grown() {
    const Nic nic;
    uint8_t* block = map_start_of_file();
    const Mr region = reg_mr(nic.pd, block, kSize, IBV_ACCESS_REMOTE_READ);
    protect(block + kSize, kSize, PROT_READ);
    REQUIRE(holds(move_away(block, 2 * kSize, kBlock), pattern(1)));
    REQUIRE(Probe(region.get(), block).read(kSize) == pattern(1));
}

}  // namespace

Table kept_memory_cases() {
    return {
        {"mremap", [] { follow_move(map(kBlock), 0, move_block); }},
        {"mremap-twice", [] { follow_move(map(kBlock), 0, move_block_twice); }},
        {"mremap-larger", [] { follow_move(map(kBlock), 0, grow_block); }},
        {"mremap-partly-registered", [] { follow_move(map(kBlock), kSize, grow_block); }},
        {"mremap-joined", [] { follow_move(map(kBlock), kSize, renew_end_and_grow); }},
        {"mremap-joined-start", [] { follow_move(map(kBlock), kSize, renew_start_and_move); }},
        {"raw-mremap", [] { follow_move(map(kBlock), 0, move_block_past_libc); }},
        {"raw-mremap-partly-registered",
         [] { follow_move(map(kBlock), kSize, move_block_past_libc); }},
        {"realloc", [] { follow_move(malloc_block(), 0, realloc_block); }},
        {"realloc-partly-registered", [] { follow_move(malloc_block(), kSize, realloc_block); }},
        {"mremap-joined-file", file_joined_and_grown},
        {"mremap-in-place", grown_in_place},
        {"mremap-half", half_moved},
        {"mremap-two-contexts", moved_in_two_contexts},
        {"mremap-under-traffic", [] { under_traffic(move_block); }},
        {"mremap-among-threads", moved_among_threads},
        {"mprotect-read", [] { protected_as(PROT_READ); }},
        {"mprotect-none", [] { protected_as(PROT_NONE); }},
        {"mprotect-under-traffic", [] { under_traffic(protect_briefly); }},
        {"protection-key", behind_a_protection_key},
        {"madv-free", lazily_freed},
        {"dontneed-file", file_discarded},
        {"failed-calls", after_failed_calls},
        {"neighbors-freed", neighbors_freed},
        {"addresses-reused", addresses_reused_among_threads},
        {"unmapped-in-child", unmapped_in_a_child},
        {"own-userfaultfd", with_own_userfaultfd},
        {"own-userfaultfd-beside", own_userfaultfd_beside_region},
        {"dlsym", dlsym_finds_libc},
        {"empty-region", empty_region},
    };
}

}  // namespace guest_check
