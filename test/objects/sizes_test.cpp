// How large queues are made, and the shared memory that they are carved from.
#include <sys/stat.h>

#include "objects/arena.hpp"
#include "objects/queue_sizes.hpp"
#include "support/catch.hpp"
#include "support/errors.hpp"

namespace uroce::objects {
namespace {

constexpr abi::Capabilities kLimits;

ibv_qp_cap grant(const ibv_qp_cap& asked, ibv_qp_type type = IBV_QPT_RC, uint64_t send_ops = 0,
                 const abi::Capabilities& limits = kLimits) {
    ibv_qp_cap granted{};
    grant_send_queue(granted, asked, type, send_ops, limits);
    grant_receive_queue(granted, asked, limits);
    return granted;
}

auto fields_of(const ibv_qp_cap& size) {
    return std::array{size.max_send_wr, size.max_recv_wr, size.max_send_sge, size.max_recv_sge,
                      size.max_inline_data};
}

bool covers(const ibv_qp_cap& large, const ibv_qp_cap& small) {
    return std::ranges::equal(fields_of(large), fields_of(small), std::greater_equal());
}

TEST_CASE("queues get a ConnectX's spare room") {
    CHECK(grant_cq_entries(100, kLimits) == 128);
    CHECK(grant_cq_entries(128, kLimits) == 255);
    CHECK(grant_cq_entries(abi::kMaxCqEntries, kLimits) == abi::kMaxCqEntries);
    CHECK(grant_srq({128, 2}, kLimits).max_wr == 255);
    CHECK(grant_srq({128, 2}, kLimits).max_sge == 3);
    CHECK(grant({.max_recv_wr = 1, .max_recv_sge = 1}).max_recv_wr == 4);
    // 65 WQEs of 320 bytes round up to 32 KiB, and 100 of 192 bytes too.
    CHECK(grant({.max_send_wr = 65, .max_inline_data = 100}).max_send_wr >= 102);
    CHECK(grant({.max_send_wr = 100, .max_inline_data = 100}, IBV_QPT_UD).max_send_wr == 170);
    CHECK(grant({.max_send_wr = 170, .max_inline_data = 100}, IBV_QPT_UD).max_send_wr == 170);
}

TEST_CASE("a QP gets at least what it asks for, within the limits, in slots that hold it") {
    const ibv_qp_type type = GENERATE(IBV_QPT_RC, IBV_QPT_UD, IBV_QPT_XRC_SEND);
    const uint64_t send_ops = GENERATE(0, IBV_QP_EX_WITH_SEND, IBV_QP_EX_WITH_RDMA_READ);
    const abi::Capabilities limits{.max_qp_wr = 1000, .max_sge = 30, .max_inline_data = 500};
    for (const uint32_t requests : {0, 1, 3, 64, 65, 1000})
        for (const uint32_t sges : {0, 1, 3, 30})
            for (const uint32_t bytes : {0, 60, 61, 300, 500}) {
                const ibv_qp_cap asked{requests, requests, sges, sges, bytes};
                const ibv_qp_cap granted = grant(asked, type, send_ops, limits);
                CAPTURE(type, send_ops, fields_of(asked), fields_of(granted));
                REQUIRE(covers(granted, asked));
                REQUIRE(covers({1000, 1000, 30, 30, 500}, granted));
                const size_t room = send_stride(granted) - sizeof(abi::SendWqe);
                REQUIRE(room >= granted.max_inline_data);
                REQUIRE(room >= granted.max_send_sge * sizeof(ibv_sge));
            }
}

struct Blocks {
    size_t bytes_in_memory() const {
        struct stat status{};
        ::fstat(arena.chunk(0).file.get(), &status);
        return status.st_blocks * 512;
    }

    const std::shared_ptr<Account> account = std::make_shared<Account>("process");
    Arena arena{*account};
};

bool is_all(const Arena::Block& block, size_t size, uint8_t byte) {
    return std::vector(block.data(), block.data() + size) == std::vector(size, byte);
}

TEST_CASE_METHOD(Blocks, "a freed block is used again, as zeroes, and its neighbours are spared") {
    const size_t size = GENERATE(1, 1000, 60'000, 70'000, 5 << 20);
    const Arena::Block before(arena, 100);
    Arena::Block block(arena, size);
    const Arena::Block after(arena, 100);
    std::memset(before.data(), 1, 100);
    std::memset(after.data(), 2, 100);
    std::memset(block.data(), 3, size);
    const void* const place = block.data();
    CHECK(block.location().offset % abi::kCacheLine == 0);

    block = {};
    block = {arena, size};
    CHECK(block.data() == place);
    CHECK(is_all(block, size, 0));
    CHECK(is_all(before, 100, 1));
    CHECK(is_all(after, 100, 2));
}

TEST_CASE_METHOD(Blocks, "a large block's pages go back to the kernel, until the arena is frozen") {
    constexpr size_t kSize = 4 << 20;
    const bool frozen = GENERATE(false, true);
    if (frozen) arena.freeze();
    std::memset(Arena::Block(arena, kSize).data(), 1, kSize);
    CHECK(bytes_in_memory() == (frozen ? kSize : 0));
}

TEST_CASE_METHOD(Blocks, "an arena grows by few files, and only so far") {
    std::vector<Arena::Block> blocks;
    while (blocks.size() < 256) blocks.emplace_back(arena, 1 << 20);
    CHECK(blocks.back().location().chunk == 6);
    CHECK(error_of([&] { arena.chunk(7); }) == EINVAL);
    CHECK(error_of([&] { blocks.emplace_back(arena, Arena::kMaxSize); }) == ENOMEM);
    CHECK(blocks.emplace_back(arena, 1).location().chunk == 7);
}

}  // namespace
}  // namespace uroce::objects
