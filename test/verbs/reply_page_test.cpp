#include "abi/reply_page.hpp"

#include <thread>

#include "support/catch.hpp"

namespace uroce::abi {
namespace {

std::span<std::byte> bytes_in(uint64_t& word) {
    return std::as_writable_bytes(std::span(&word, 1));
}

TEST_CASE("the reply page takes only a reply that is expected and fits") {
    ReplyPage page;
    uint64_t sent = 7, received = 0;
    CHECK_FALSE(page.offer(bytes_in(sent)));
    page.expect();
    CHECK_FALSE(page.offer(std::vector<std::byte>(sizeof page)));
    CHECK(page.offer(bytes_in(sent)));
    CHECK(page.take(bytes_in(received)));
    CHECK(received == 7);

    page.expect();
    page.decline();
    CHECK_FALSE(page.is_expected());
    CHECK_FALSE(page.take(bytes_in(received)));
}

TEST_CASE("a reply that races with the end of the wait comes exactly one way") {
    ReplyPage page;
    for (uint64_t sent = 1; sent <= 500; ++sent) {
        page.expect();
        bool was_offered = false;
        std::thread daemon([&] { was_offered = page.offer(bytes_in(sent)); });
        for (uint64_t yields = sent % 50; yields > 0; --yields) std::this_thread::yield();
        uint64_t received = 0;
        const bool was_taken = page.take(bytes_in(received));
        daemon.join();
        REQUIRE(was_taken == was_offered);
        REQUIRE(received == (was_taken ? sent : 0));
    }
}

}  // namespace
}  // namespace uroce::abi
