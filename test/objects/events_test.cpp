// The control plane's loop, and the events and explanations that it sends to programs.
#include <sys/eventfd.h>

#include <numeric>
#include <thread>

#include "objects/event_channel.hpp"
#include "objects/explanations.hpp"
#include "support/catch.hpp"

namespace uroce::objects {
namespace {

using namespace std::chrono_literals;
using Texts = std::vector<std::string>;
using Cookies = std::vector<uint64_t>;

void run_until(EventLoop& loop, const std::function<bool()>& done) {
    loop.run_until(done, Clock::now() + 20s);
    REQUIRE(done());
}

TEST_CASE("a timed task waits for its time, and one that throws stops nothing") {
    EventLoop loop;
    std::string order;
    loop.after(1h, [&] { order += 'x'; });
    loop.after(0ms, [&] {
        order += 'a';
        loop.after(2ms, [&] { order += 'b'; });
        throw std::runtime_error("the test expects this line");
    });
    run_until(loop, [&] { return order.size() == 2; });
    CHECK(order == "ab");
}

TEST_CASE("a ticker is called again at the time that it names") {
    EventLoop loop;
    const Time due = Clock::now() + 5ms;
    bool ticked = false;
    loop.add_ticker([&](Time now) { return (ticked = now >= due) ? kNever : due; });
    const Time limit = due + 20s;
    loop.run_until([&] { return ticked; }, limit);
    CHECK(Clock::now() < limit);
}

TEST_CASE("tasks from another thread wake the loop, and run in order") {
    EventLoop loop;
    std::vector<int> ran;
    const std::jthread poster([&] {
        for (int i = 0; i < 1000; ++i) loop.post([&ran, i] { ran.push_back(i); });
    });
    run_until(loop, [&] { return ran.size() == 1000; });
    CHECK(std::ranges::is_sorted(ran));
}

TEST_CASE("a watch that has ended is not called, even if its descriptor was ready") {
    EventLoop loop;
    const Fd first(::eventfd(1, 0)), second(::eventfd(1, 0));
    std::optional<EventLoop::Watch> watches[2];
    int calls = 0;
    const auto end_both = [&] {
        for (auto& watch : watches) watch.reset();
        ++calls;
    };
    watches[0].emplace(loop, first.get(), end_both);
    watches[1].emplace(loop, second.get(), end_both);
    run_until(loop, [&] { return calls > 0; });
    CHECK(calls == 1);
}

struct Channel {
    // Reads as a program does, while the loop sends the backlog.
    Cookies read(size_t count) {
        Cookies cookies;
        run_until(loop, [&] {
            for (abi::Event event{};
                 ::recv(channel.program_end(), &event, sizeof event, MSG_DONTWAIT) > 0;)
                cookies.push_back(event.cookie);
            return cookies.size() >= count;
        });
        return cookies;
    }

    EventLoop loop;
    EventChannel channel{loop};
};

TEST_CASE_METHOD(Channel, "withdrawing one object's events leaves the others' in order") {
    // The larger number is more than a socket holds.
    const uint64_t count = GENERATE(1, 2, 5, 3000);
    constexpr uint64_t kWithdrawn = UINT64_MAX;
    Cookies kept(count);
    std::iota(kept.begin(), kept.end(), 0);
    for (const uint64_t cookie : kept) {
        channel.post({cookie});
        channel.post({kWithdrawn});
    }
    channel.post({kept.emplace_back(count)});
    CHECK(channel.withdraw(kWithdrawn) == count);
    CHECK(channel.withdraw(kWithdrawn) == 0);
    CHECK(read(kept.size()) == kept);
}

Texts texts_for(const Explanations& explanations, const Viewer& viewer) {
    Texts texts;
    for (const auto& entry : explanations.recent(viewer)) texts.push_back(entry.text);
    return texts;
}

// Each message starts with its Blame.
Texts texts_from(const Fd& socket) {
    Texts texts;
    char message[256];
    for (ssize_t size = 0;
         (size = ::recv(socket.get(), message, sizeof message, MSG_DONTWAIT)) > 0;)
        texts.emplace_back(message + 1, message + size);
    return texts;
}

TEST_CASE("users see only their own explanations, and cannot push out another's") {
    Explanations explanations;
    explanations.add({.uid = 2}, abi::Blame::program, "quiet");
    explanations.add({}, abi::Blame::elsewhere, "the device's");
    for (int i = 0; i < 100; ++i)
        explanations.add({.uid = 1}, abi::Blame::program, std::to_string(i));

    CHECK(texts_for(explanations, {.uid = 2}) == Texts{"quiet"});
    const Texts noisy = texts_for(explanations, {.uid = 1});
    CHECK(noisy.size() == 64);
    CHECK(noisy.back() == "99");
    const Texts all = texts_for(explanations, {.uid = 1, .manages = true});
    CHECK(all.size() == 66);
    CHECK(all.at(0) == "quiet");
}

TEST_CASE("a follower hears of its own run, and of the device if it manages it") {
    const bool manages = GENERATE(false, true);
    Explanations explanations;
    Explanations::Follower follower(explanations, {1, manages}, 7);
    explanations.add({.uid = 1, .run = 7}, abi::Blame::program, "ours");
    explanations.add({.uid = 1, .run = 8}, abi::Blame::program, "another run's");
    explanations.add({}, abi::Blame::elsewhere, "the device's");
    CHECK(texts_from(follower.take_reader()) ==
          (manages ? Texts{"ours", "the device's"} : Texts{"ours"}));
    CHECK(follower.misuses() == 1);
}

TEST_CASE("a flood of explanations is cut short, and hides no misuse") {
    Explanations explanations;
    Explanations::Follower follower(explanations, {1}, 7);
    for (int i = 0; i < 2000; ++i) explanations.add({1, 0, 7}, abi::Blame::elsewhere, "flood");
    explanations.add({1, 0, 7}, abi::Blame::program, "misuse");

    const Texts texts = texts_from(follower.take_reader());
    CHECK(texts.back() == "misuse");
    size_t accounted_for = 0;
    for (const std::string& text : texts)
        accounted_for += text.starts_with('(') ? std::stoul(text.substr(1)) : 1;
    CHECK(texts.size() < 2000);
    CHECK(accounted_for == 2001);
}

}  // namespace
}  // namespace uroce::objects
