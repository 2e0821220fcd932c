#include "dma/helper.hpp"

#include <atomic>
#include <thread>

#include "support/catch.hpp"

namespace uroce::dma {
namespace {

TEST_CASE("a job runs exactly once, here or on the helper, and its stores are seen after it") {
    Helper helper;
    unsigned runs = 0;
    std::thread::id runner;
    const Helper::Job job = [&] {
        ++runs;
        runner = std::this_thread::get_id();
    };
    for (unsigned round = 1; round <= 2000; ++round) {
        helper.start(job);
        // Each length of delay meets the helper at another point.
        for (unsigned yields = round % 4; yields > 0; --yields) std::this_thread::yield();
        const bool helped = helper.finish();
        if (runs != round || helped == (runner == std::this_thread::get_id()))
            FAIL("round " << round << ": " << runs << " runs, helped: " << helped);
    }
    CHECK(runs == 2000);
}

TEST_CASE("a helper that has gone to sleep wakes for a job, and a long job is waited for") {
    Helper helper;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    std::atomic_flag begun;
    bool ended = false;
    const Helper::Job job = [&] {
        begun.test_and_set();
        begun.notify_one();
        std::this_thread::sleep_for(std::chrono::milliseconds(5));
        ended = true;
    };
    helper.start(job);
    begun.wait(false);
    CHECK(helper.finish());
    CHECK(ended);
}

TEST_CASE("ending a helper finishes its job") {
    bool done = false;
    const Helper::Job job = [&] { done = true; };
    Helper().start(job);
    CHECK(done);
}

}  // namespace
}  // namespace uroce::dma
