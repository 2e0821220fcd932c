// Windows, re-registration, on-demand paging and device memory.
#include <fcntl.h>
#include <sys/mman.h>

#include <cstring>

#include "abi/flush.hpp"
#include "fixture.hpp"

namespace features {
namespace {

using Window = std::unique_ptr<ibv_mw, Destroy<ibv_dealloc_mw>>;
constexpr int kOnDemand = kAllAccess | IBV_ACCESS_ON_DEMAND;

Window alloc_window(ibv_pd* pd, ibv_mw_type type) {
    return Window(must(ibv_alloc_mw(pd, type), "allocate a window"));
}

bool holds(const uint8_t* memory, const Bytes& bytes, size_t size = kSize) {
    return std::memcmp(memory, bytes.data(), size) == 0;
}

void window_of_type_1() {
    const Nic nic;
    const Buffer source(nic.pd, 1);
    const Buffer target(nic.pd, 2, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
    const Link link(nic.pd);
    const Window window = alloc_window(nic.pd, IBV_MW_TYPE_1);
    const uint64_t start = target.remote().address;
    const auto bind = [&](uint64_t length, unsigned access) {
        ibv_mw_bind wanted{0, IBV_SEND_SIGNALED, {target.region.get(), start, length, access}};
        must(ibv_bind_mw(link.server.qp, window.get(), &wanted), "bind a window");
        REQUIRE(next_success(link.server.cq).opcode == IBV_WC_BIND_MW);
        return Remote{start, window->rkey};
    };

    const Remote half = bind(kSize / 2, IBV_ACCESS_REMOTE_WRITE);
    REQUIRE(try_write(nic.pd, source, half, kSize / 2 + 1) == IBV_WC_REM_ACCESS_ERR);
    REQUIRE(target.bytes == pattern(2));
    REQUIRE(try_write(nic.pd, source, half, kSize / 2) == IBV_WC_SUCCESS);
    REQUIRE(holds(target.bytes.data(), source.bytes, kSize / 2));
    REQUIRE(ibv_dereg_mr(target.region.get()) == EBUSY);

    const Remote whole = bind(kSize, IBV_ACCESS_REMOTE_WRITE);
    REQUIRE(try_write(nic.pd, source, half, 1) == IBV_WC_REM_ACCESS_ERR);
    REQUIRE(try_write(nic.pd, source, whole) == IBV_WC_SUCCESS);
    REQUIRE(try_write(nic.pd, source, bind(kSize, IBV_ACCESS_REMOTE_READ)) != IBV_WC_SUCCESS);
    REQUIRE(try_write(nic.pd, source, bind(0, IBV_ACCESS_REMOTE_WRITE)) != IBV_WC_SUCCESS);
}

// A window of type 2, bound by a link's server, and known to work.
struct BoundWindow : Nic {
    explicit BoundWindow(unsigned more_access = 0) {
        const uint64_t start = target.remote().address;
        remote = {more_access & IBV_ACCESS_ZERO_BASED ? 0 : start, ibv_inc_rkey(window->rkey)};
        ibv_send_wr wr = request(IBV_WR_BIND_MW);
        wr.bind_mw = {window.get(),
                      remote.key,
                      {target.region.get(), start, kSize, IBV_ACCESS_REMOTE_WRITE | more_access}};
        REQUIRE(perform(link.server.qp, wr) == IBV_WC_SUCCESS);
        REQUIRE(write() == IBV_WC_SUCCESS && target.bytes == source.bytes);
    }
    ibv_wc_status write() const {
        return perform(link.client.qp, request(IBV_WR_RDMA_WRITE, remote), source.sge());
    }
    ibv_send_wr invalidating(ibv_wr_opcode opcode) const {
        ibv_send_wr wr = request(opcode);
        wr.invalidate_rkey = remote.key;
        return wr;
    }

    Buffer source{pd, 1};
    Buffer target{pd, 2};
    Link link{pd};
    Window window = alloc_window(pd, IBV_MW_TYPE_2);
    Remote remote;
};

// Type 2B: it serves one QP alone, which may be destroyed first.
void window_of_type_2() {
    BoundWindow bound(IBV_ACCESS_ZERO_BASED);
    REQUIRE(try_write(bound.pd, bound.source, bound.remote) == IBV_WC_REM_ACCESS_ERR);
    REQUIRE(bound.write() == IBV_WC_SUCCESS);
    REQUIRE(ibv_destroy_qp(bound.link.server.owned_qp.release()) == 0);
}

void local_invalidate() {
    const BoundWindow bound;
    post(bound.link.server.qp, bound.invalidating(IBV_WR_LOCAL_INV));
    REQUIRE(next_success(bound.link.server.cq).opcode == IBV_WC_LOCAL_INV);
    REQUIRE(bound.write() == IBV_WC_REM_ACCESS_ERR);
}

void send_with_invalidate() {
    const BoundWindow bound;
    const Buffer inbox(bound.pd, 3);
    expect_message(bound.link.server.qp, inbox.sge());
    post(bound.link.client.qp, bound.invalidating(IBV_WR_SEND_WITH_INV), bound.source.sge());
    next_success(bound.link.client.cq);
    const ibv_wc received = next_success(bound.link.server.cq);
    REQUIRE(received.wc_flags == IBV_WC_WITH_INV && received.invalidated_rkey == bound.remote.key);
    REQUIRE(inbox.bytes == bound.source.bytes);
    REQUIRE(bound.write() == IBV_WC_REM_ACCESS_ERR);
}

void reregistration() {
    const Nic nic;
    const Pd other_pd = alloc_pd(nic.context);
    const Buffer source(nic.pd, 1);
    Bytes elsewhere = pattern(3);
    const Buffer target(nic.pd, 2);
    ibv_mr* region = target.region.get();

    REQUIRE(ibv_rereg_mr(region, IBV_REREG_MR_CHANGE_TRANSLATION, nullptr, elsewhere.data(), kSize,
                         0) == 0);
    const Remote moved{number(elsewhere.data()), region->rkey};
    REQUIRE(try_write(nic.pd, source, target.remote()) == IBV_WC_REM_ACCESS_ERR);
    REQUIRE(try_write(nic.pd, source, moved) == IBV_WC_SUCCESS);
    REQUIRE(elsewhere == source.bytes && target.bytes == pattern(2));

    // Remote writes need local ones. The failed change leaves the region as it was.
    REQUIRE(ibv_rereg_mr(region, IBV_REREG_MR_CHANGE_ACCESS, nullptr, nullptr, 0,
                         IBV_ACCESS_REMOTE_WRITE) == IBV_REREG_MR_ERR_INPUT);
    REQUIRE(try_write(nic.pd, source, moved) == IBV_WC_SUCCESS);

    REQUIRE(ibv_rereg_mr(region, IBV_REREG_MR_CHANGE_PD, other_pd.get(), nullptr, 0, 0) == 0);
    REQUIRE(try_write(nic.pd, source, moved) == IBV_WC_REM_ACCESS_ERR);
    REQUIRE(try_write(other_pd.get(), Buffer(other_pd.get(), 4), moved) == IBV_WC_SUCCESS);
    REQUIRE(elsewhere == pattern(4));
}

// Local keys go by the iova too, also for the small payloads that ride in the rings.
void iova() {
    constexpr uint64_t kIova = 0xabcd00000000;
    const Nic nic;
    const Buffer other(nic.pd, 1);
    Bytes bytes = pattern(2);
    const Mr region(must(ibv_reg_mr_iova(nic.pd, bytes.data(), kSize, kIova, kAllAccess), "iova"));
    const Link link(nic.pd);
    for (const uint32_t size : {16U, kSize - 100}) {
        expect_message(link.server.qp, other.sge());
        link.send({kIova + 100, size, region->lkey});
        REQUIRE(holds(&bytes[100], other.bytes, size));
        expect_message(link.server.qp, {kIova + 7, size, region->lkey});
        link.send(other.sge(size));
        REQUIRE(holds(&bytes[7], other.bytes, size));
    }
    REQUIRE(try_write(nic.pd, other, {number(bytes.data()), region->rkey}) != IBV_WC_SUCCESS);
    REQUIRE(try_write(nic.pd, other, {kIova, region->rkey}) == IBV_WC_SUCCESS);
    REQUIRE(bytes == other.bytes);
}

// Pages that nothing has touched yet. With `at`, in place of what was there.
uint8_t* fresh_pages(size_t size, void* at = nullptr) {
    void* pages = ::mmap(at, size, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0);
    REQUIRE(pages != MAP_FAILED);
    return static_cast<uint8_t*>(pages);
}

// Tries each operation that `claims` has, into pages that were replaced after their registration.
// `deliver` posts a receive and sends to it.
template <class Deliver>
void check_paging_claims(uint32_t claims, ibv_mr* region, uint8_t* pages, ibv_qp* qp,
                         const auto& addressed, Deliver deliver) {
    constexpr uint32_t kLength = 1000;
    const Bytes wanted = pattern(claims, kLength);
    uint8_t* const from = pages;
    uint8_t* const to = pages + kSize;
    const auto works = [&](uint32_t claim, const auto& operation) {
        if (!(std::exchange(claims, claims & ~claim) & claim)) return true;
        std::ranges::copy(wanted, fresh_pages(size_t{2} * kSize, pages));
        return operation();
    };
    const auto run = [&](ibv_wr_opcode opcode, uint8_t* local, uint8_t* remote, uint32_t length) {
        return perform(qp, addressed(request(opcode, {number(remote), region->rkey})),
                       sge_of(region, local, length)) == IBV_WC_SUCCESS;
    };

    for (const uint32_t claim : {IBV_ODP_SUPPORT_RECV, IBV_ODP_SUPPORT_SRQ_RECV})
        REQUIRE(works(claim, [&] {
            const ibv_wc received = deliver(claim == IBV_ODP_SUPPORT_SRQ_RECV,
                                            sge_of(region, from, kLength), sge_of(region, to));
            claims &= ~IBV_ODP_SUPPORT_SEND;
            return holds(to + received.byte_len - kLength, wanted, kLength);
        }));
    REQUIRE(works(IBV_ODP_SUPPORT_WRITE, [&] {
        // UC's completion doesn't wait for the WRITE to land. The SEND behind it does.
        if (!run(IBV_WR_RDMA_WRITE, from, to, kLength)) return false;
        if (qp->qp_type == IBV_QPT_UC) deliver(false, ibv_sge{}, sge_of(region, to));
        return holds(to, wanted, kLength);
    }));
    REQUIRE(works(IBV_ODP_SUPPORT_READ, [&] {
        return run(IBV_WR_RDMA_READ, to, from, kLength) && holds(to, wanted, kLength);
    }));
    REQUIRE(works(IBV_ODP_SUPPORT_ATOMIC,
                  [&] { return run(IBV_WR_ATOMIC_FETCH_AND_ADD, from, to, 8) && *to == 1; }));
    // placement-check tries these, since ibv_post_send has neither.
    REQUIRE((claims & ~(uroce::abi::kOdpSupportFlush | uroce::abi::kOdpSupportAtomicWrite)) == 0);
}

void check_paging(const Nic& nic, ibv_mr* region, uint8_t* pages) {
    const ibv_device_attr_ex device = attributes_of(nic.context);
    const auto& [rc, uc, ud] = device.odp_caps.per_transport_caps;
    const Srq srq = create_srq(nic.pd, 4);
    for (const auto& [type, claims] :
         {std::pair(IBV_QPT_RC, rc), {IBV_QPT_UC, uc}, {IBV_QPT_UD, ud}}) {
        const Link plain(nic.pd, type);
        const Link sharing(nic.pd, type, srq.get());
        check_paging_claims(claims, region, pages, plain.client.qp, std::identity(),
                            [&](bool shared, ibv_sge from, ibv_sge to) {
                                const Link& link = shared ? sharing : plain;
                                expect_message(link.server.qp, to);
                                return link.send(from);
                            });
    }

    const Xrcd xrcd = open_xrcd(nic.context, -1, O_CREAT);
    const XrcSrq queue(nic.pd, xrcd.get());
    const XrcLink link(nic.pd, xrcd.get());
    check_paging_claims(
        device.xrc_odp_caps, region, pages, link.client.qp,
        [&](const ibv_send_wr& wr) { return queue.addressed(wr); },
        [&](bool /*shared*/, ibv_sge from, ibv_sge to) {
            queue.expect_message(to);
            post(link.client.qp, queue.addressed(request(IBV_WR_SEND)), from);
            next_success(link.client.cq);
            return next_success(queue.cq.get());
        });

    // A hole fails the access, not the program.
    const Buffer source(nic.pd, 1);
    const Link last(nic.pd);
    REQUIRE(::munmap(pages, kSize) == 0);
    REQUIRE(perform(last.client.qp, request(IBV_WR_RDMA_WRITE, {number(pages), region->rkey}),
                    source.sge()) == IBV_WC_REM_ACCESS_ERR);
}

void explicit_paging() {
    const Nic nic;
    uint8_t* pages = fresh_pages(size_t{2} * kSize);
    check_paging(nic, reg_mr(nic.pd, pages, size_t{2} * kSize, kOnDemand).get(), pages);
}

void implicit_paging() {
    const Nic nic;
    const Mr everything = reg_mr(nic.pd, nullptr, SIZE_MAX, kOnDemand);
    check_paging(nic, everything.get(), fresh_pages(size_t{2} * kSize));
}

void prefetch() {
    const Nic nic;
    uint8_t* pages = fresh_pages(kSize);
    const Mr region = reg_mr(nic.pd, pages, kSize, kOnDemand);
    const auto advise = [&](ibv_advise_mr_advice advice, ibv_sge range) {
        return ibv_advise_mr(nic.pd, advice, IBV_ADVISE_MR_FLAG_FLUSH, &range, 1);
    };
    const auto is_resident = [&] {
        unsigned char flags = 0;
        return ::mincore(pages, 1, &flags) == 0 && (flags & 1);
    };

    const ibv_sge all = sge_of(region.get(), pages);
    REQUIRE(advise(IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT, all) == 0 && !is_resident());
    REQUIRE(advise(IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, all) == 0 && is_resident());
    REQUIRE(advise(IBV_ADVISE_MR_ADVICE_PREFETCH, sge_of(region.get(), pages + 1)) == EFAULT);
    REQUIRE(advise(IBV_ADVISE_MR_ADVICE_PREFETCH, Buffer(nic.pd, 1).sge()) == EINVAL);
}

void device_memory() {
    const Nic nic;
    const uint64_t size = attributes_of(nic.context).max_dm_size;
    ibv_alloc_dm_attr wanted{size};
    const std::unique_ptr<ibv_dm, Destroy<ibv_free_dm>> memory(
        must(ibv_alloc_dm(nic.context, &wanted), "allocate device memory"));
    REQUIRE(!ibv_alloc_dm(nic.context, &wanted) && errno == ENOMEM);
    const uint64_t offset = size - kSize;
    const auto register_at = [&](uint64_t start) {
        return ibv_reg_dm_mr(nic.pd, memory.get(), start, kSize,
                             kAllAccess | IBV_ACCESS_ZERO_BASED);
    };
    REQUIRE(!register_at(offset + 4) && !register_at(-uint64_t{kSize}));
    const Mr region(must(register_at(offset), "register device memory"));
    REQUIRE(ibv_free_dm(memory.get()) == EBUSY);

    const Buffer buffer(nic.pd, 1);
    Bytes seen(kSize);
    REQUIRE(try_write(nic.pd, buffer, {0, region->rkey}) == IBV_WC_SUCCESS);
    REQUIRE(ibv_memcpy_from_dm(seen.data(), memory.get(), offset, kSize) == 0);
    REQUIRE(seen == buffer.bytes);

    const Link link(nic.pd);
    REQUIRE(ibv_memcpy_to_dm(memory.get(), offset, pattern(2).data(), kSize) == 0);
    expect_message(link.server.qp, buffer.sge());
    link.send({0, kSize, region->lkey});
    REQUIRE(buffer.bytes == pattern(2));

    expect_message(link.server.qp, {8, 16, region->lkey});
    link.send(buffer.sge(16));
    REQUIRE(ibv_memcpy_from_dm(seen.data(), memory.get(), offset + 8, 16) == 0);
    REQUIRE(holds(seen.data(), buffer.bytes, 16));
}

}  // namespace

cases::Table memory_cases() {
    return {{"window-1", window_of_type_1},
            {"window-2", window_of_type_2},
            {"local-invalidate", local_invalidate},
            {"send-with-invalidate", send_with_invalidate},
            {"reregistration", reregistration},
            {"iova", iova},
            {"explicit-paging", explicit_paging},
            {"implicit-paging", implicit_paging},
            {"prefetch", prefetch},
            {"device-memory", device_memory}};
}

}  // namespace features
