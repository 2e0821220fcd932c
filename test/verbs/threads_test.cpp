// Where one of a program's threads waits for another.
#include <thread>

#include "support/catch.hpp"
#include "verbs/event_gate.hpp"
#include "verbs/queue_lock.hpp"

namespace uroce::verbs {
namespace {

TEST_CASE("destroying an object waits until each event that was read is acknowledged") {
    ibv_cq cq{.mutex = PTHREAD_MUTEX_INITIALIZER, .cond = PTHREAD_COND_INITIALIZER};
    const Acknowledgements acknowledgements{cq.mutex, cq.cond, cq.comp_events_completed};
    CHECK(acknowledgements.await(0));
    acknowledgements.add(2);
    std::atomic<int> begun = 2;
    const std::jthread reader([&] {
        while (begun < 4) {
            std::this_thread::sleep_for(std::chrono::milliseconds(2));
            ++begun;
            acknowledgements.add(1);
        }
    });
    while (!acknowledgements.await(4)) {
    }
    CHECK(begun == 4);
}

TEST_CASE("a queue's lock admits one thread at a time") {
    QueueLock lock;
    int inside = 0, most_inside = 0;
    const auto visit = [&] {
        for (int i = 0; i < 200; ++i) {
            const std::scoped_lock held(lock);
            most_inside = std::max(most_inside, ++inside);
            std::this_thread::yield();
            --inside;
        }
    };
    lock.lock();
    ++inside;
    std::jthread other(visit);
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    --inside;
    lock.unlock();
    visit();
    other.join();
    CHECK(most_inside == 1);
}

}  // namespace
}  // namespace uroce::verbs
