// Memory that goes away while it is registered.
#pragma once

#include <sys/shm.h>
#include <sys/syscall.h>

#include "rig.hpp"

namespace trust_check {

constexpr size_t kBlock = 256 * kPage;

// A small message rides in the rings, and the worker copies a large one.
constexpr std::array kSizes{size_t{8}, 2 * kPage};

inline void require_out_of_reach(const Pair& pair, const Mr& lost, size_t offset, size_t size) {
    const auto& [us, peer, stamp] = pair;
    const ibv_sge gone = part_of(lost, offset, size);
    for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ})
        pair.run(opcode, us.first(size), gone, IBV_WC_REM_ACCESS_ERR, "a late access");
}

inline void require_no_send(const Pair& pair, ibv_sge gone) {
    post(pair.peer.qp, IBV_WR_RDMA_WRITE, gone, pair.us.first(gone.length));
    expect(pair.peer.cq, IBV_WC_LOC_PROT_ERR, "a WRITE from lost memory");
    pair.reconnect();
}

inline void require_no_receive(const Pair& pair, ibv_sge gone) {
    receive_into(pair.peer.qp, gone);
    post(pair.us.qp, IBV_WR_SEND, pair.us.first(gone.length));
    expect(pair.peer.cq, IBV_WC_LOC_PROT_ERR, "a receive into lost memory");
    pair.reconnect();
}

// `lose` takes away at least the second half of the block. Other memory then takes its place.
inline void stale(void* block, const std::function<void(uint8_t*)>& lose) {
    const Pair pair;
    const Mr region = pair.peer.add(block, kBlock);
    const uint64_t start = reinterpret_cast<uint64_t>(block);
    const size_t offset = (start + kBlock * 3 / 4) / kPage * kPage - start;
    pair.run(IBV_WR_RDMA_WRITE, pair.us.first(kPage), part_of(region, offset, 0), IBV_WC_SUCCESS,
             "a WRITE in time");
    lose(static_cast<uint8_t*>(block));

    // Past the library, which would otherwise take this for the loss.
    auto* next = reinterpret_cast<uint8_t*>(start + offset);
    check(::syscall(SYS_mmap, next, 2 * kPage, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
          "map memory");
    for (const size_t size : kSizes) {
        require_out_of_reach(pair, region, offset, size);
        require_no_send(pair, part_of(region, offset, size));
        require_no_receive(pair, part_of(region, offset, size));
    }
    require(is_all(next, 2 * kPage, 0), "what is mapped there next is untouched");
    require(is_all(pair.us.bytes.data(), End::kSize, 0xab), "none of it was read");
}

inline void after_munmap() {
    stale(map(kBlock), [](uint8_t* block) { ::munmap(block, kBlock); });
}

inline void after_mmap_over() {
    stale(map(kBlock), [](uint8_t* block) {
        require(::mmap(block, kBlock, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) ==
                    block,
                "mmap works");
    });
}

inline void after_mremap_away() {
    stale(map(kBlock), [](uint8_t* block) {
        require(::mremap(block, kBlock, kBlock, MREMAP_MAYMOVE | MREMAP_FIXED, map(kBlock)) !=
                    MAP_FAILED,
                "mremap works");
    });
}

inline void after_mremap_smaller() {
    stale(map(kBlock), [](uint8_t* block) {
        require(::mremap(block, kBlock, kPage, 0) == block, "mremap works");
    });
}

inline void after_free() { stale(std::malloc(kBlock), std::free); }

inline void after_realloc() {
    void* smaller = nullptr;
    stale(std::malloc(kBlock), [&](uint8_t* block) { smaller = std::realloc(block, kPage); });
    std::free(smaller);
}

inline void after_shmdt() {
    const int segment = check(::shmget(IPC_PRIVATE, kBlock, 0600), "make a segment");
    void* block = ::shmat(segment, nullptr, 0);
    ::shmctl(segment, IPC_RMID, nullptr);
    stale(block, [](uint8_t* attached) { ::shmdt(attached); });
}

// The rest of the region still works. Neither a window nor new rights bring the hole back.
inline void around_a_hole() {
    const Pair pair;
    const auto& [us, peer, stamp] = pair;
    uint8_t* block = map(3 * kPage);
    const Mr region = peer.add(block, 3 * kPage, kAllAccess | IBV_ACCESS_MW_BIND);
    ibv_mw* window = must(ibv_alloc_mw(peer.pd.get(), IBV_MW_TYPE_1), "allocate a window");
    ibv_mw_bind bind{.send_flags = IBV_SEND_SIGNALED,
                     .bind_info = {region.get(), reinterpret_cast<uint64_t>(block), 3 * kPage,
                                   IBV_ACCESS_REMOTE_WRITE}};
    must(ibv_bind_mw(peer.qp.get(), window, &bind), "bind a window");
    expect(peer.cq, IBV_WC_SUCCESS, "a bind");
    ::munmap(block + kPage, kPage);
    map(kPage, block + kPage);

    const auto write_pages = [&](uint32_t key, ibv_wc_status in_the_hole) {
        for (const size_t page : {0, 1, 2})
            pair.run(IBV_WR_RDMA_WRITE, us.first(kPage),
                     {part_of(region, page * kPage, 0).addr, 0, key},
                     page == 1 ? in_the_hole : IBV_WC_SUCCESS, "a WRITE to one page");
    };
    write_pages(region->rkey, IBV_WC_REM_ACCESS_ERR);
    write_pages(window->rkey, IBV_WC_REM_ACCESS_ERR);
    must(ibv_dealloc_mw(window), "free a window");
    must(ibv_rereg_mr(region.get(), IBV_REREG_MR_CHANGE_ACCESS, nullptr, nullptr, 0, kAllAccess),
         "change rights");
    write_pages(region->rkey, IBV_WC_REM_ACCESS_ERR);
    require(is_all(block, kPage, 0xab) && is_all(block + kPage, kPage, 0),
            "only the hole is spared");
    must(ibv_rereg_mr(region.get(), IBV_REREG_MR_CHANGE_TRANSLATION, nullptr, block, 3 * kPage, 0),
         "register anew");
    write_pages(region->rkey, IBV_WC_SUCCESS);
    require(is_all(block, 3 * kPage, 0xab), "the new memory is registered");
}

// The message has arrived, and its completion is polled only after the loss.
inline void before_the_poll() {
    const Pair pair;
    uint8_t* block = map(kPage);
    const Mr region = pair.peer.add(block, kPage);
    receive_into(pair.peer.qp, part_of(region, 0, 8));
    pair.run(IBV_WR_SEND, pair.us.first(8), {}, IBV_WC_SUCCESS, "a SEND");
    ::munmap(block, kPage);
    map(kPage, block);
    expect(pair.peer.cq, IBV_WC_SUCCESS, "its receive");
    require(is_all(block, kPage, 0), "what is mapped there next is untouched");
}

inline void on_demand() {
    const Pair pair;
    uint8_t* block = map(kPage);
    const Mr region = pair.peer.add(block, kPage, kAllAccess | IBV_ACCESS_ON_DEMAND);
    ::munmap(block, kPage);
    require_out_of_reach(pair, region, 0, kPage);
    map(kPage, block);
    pair.run(IBV_WR_RDMA_WRITE, pair.us.first(kPage), part_of(region, 0, 0), IBV_WC_SUCCESS,
             "a WRITE");
    require(is_all(block, kPage, 0xab), "it lands in the new mapping");
}

inline void truncated(const std::function<void(const Pair&, const Mr&)>& use) {
    Pair pair;
    const Fd file(check(::memfd_create("truncated", 0), "make a file"));
    check(::ftruncate(file.get(), kBlock), "size a file");
    const Mr region = pair.peer.add(map(kBlock, nullptr, MAP_SHARED, file.get()), kBlock);
    pair.run(IBV_WR_RDMA_WRITE, pair.us.first(kPage), part_of(region, 0, 0), IBV_WC_SUCCESS,
             "a WRITE in time");
    check(::ftruncate(file.get(), 0), "truncate a file");
    use(pair, region);
    pair.require_working();
}

inline void after_truncation() {
    truncated([](const Pair& pair, const Mr& region) {
        for (const size_t size : kSizes) require_out_of_reach(pair, region, 0, size);
        pair.run(IBV_WR_ATOMIC_FETCH_AND_ADD, pair.us.first(8), part_of(region, 0, 8),
                 IBV_WC_REM_ACCESS_ERR, "an atomic");
        require_no_send(pair, part_of(region, 0, 2 * kPage));
        require_no_receive(pair, part_of(region, 0, 2 * kPage));
    });
}

inline void small_send_after_truncation() {
    truncated(
        [](const Pair& pair, const Mr& region) { require_no_send(pair, part_of(region, 0, 8)); });
}

inline void small_receive_after_truncation() {
    truncated([](const Pair& pair, const Mr& region) {
        require_no_receive(pair, part_of(region, 0, 8));
    });
}

}  // namespace trust_check
