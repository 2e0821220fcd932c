// verbs-processes CASE: uses verbs the way a program with several processes or threads does.
#include <spawn.h>

#include <atomic>
#include <cstdlib>
#include <future>

#include "fixture.hpp"

namespace {

using namespace cases;
using namespace features;

// Small payloads and large ones take different ways to memory.
void exchange_messages(ibv_pd* pd, uint32_t seed) {
    const Buffer source(pd, seed);
    const Buffer inbox(pd, ~seed);
    const Link link(pd);
    for (const uint32_t size : {16U, kSize}) {
        expect_message(link.server.qp, inbox.sge());
        link.send(source.sge(size));
        REQUIRE(std::equal(inbox.bytes.begin(), inbox.bytes.begin() + size, source.bytes.begin()));
    }
}

void use_the_device() { exchange_messages(Nic().pd, 1); }

// A region stays the parent's, though a child has a copy of it at the same address.
void fork_after_registering() {
    const Nic nic;
    const Buffer source(nic.pd, 1);
    const Buffer target(nic.pd, 2);
    const Link link(nic.pd);
    const auto write = [&] {
        return perform(link.client.qp, request(IBV_WR_RDMA_WRITE, target.remote()), source.sge());
    };
    // Its bytes wait in the CQ, which the child shares.
    const Buffer inbox(nic.pd, 4);
    expect_message(link.server.qp, inbox.sge());
    REQUIRE(perform(link.client.qp, link.message(), source.sge(16)) == IBV_WC_SUCCESS);
    int written[2];
    must(::pipe(written), "make a pipe");
    const pid_t child = in_child([&] {
        char byte = 0;
        REQUIRE(::read(written[0], &byte, 1) == 1 && target.bytes == pattern(2));
        exchange_messages(nic.pd, 3);
        use_the_device();
    });
    REQUIRE(write() == IBV_WC_SUCCESS && target.bytes == source.bytes);
    REQUIRE(::write(written[1], "", 1) == 1 && succeeds(child));
    REQUIRE(write() == IBV_WC_SUCCESS);
    next_success(link.server.cq);
    REQUIRE(std::equal(inbox.bytes.begin(), inbox.bytes.begin() + 16, source.bytes.begin()));
}

// As a server does that puts itself in the background. The test waits for the child's word.
void child_outlives_parent() {
    const Nic nic;
    const pid_t parent = ::getpid();
    in_child([&] {
        while (::getppid() == parent) ::usleep(1000);
        exchange_messages(nic.pd, 1);
        say("the child is done");
    });
    ::_exit(0);
}

void spawn_and_exec() {
    const Nic nic;
    const Buffer buffer(nic.pd, 1);
    const Link link(nic.pd);
    char path[] = "/proc/self/exe";
    char plain[] = "plain";
    char* const arguments[] = {path, plain, nullptr};
    pid_t child = 0;
    must(::posix_spawn(&child, path, nullptr, nullptr, arguments, environ), "spawn");
    REQUIRE(succeeds(child));
    REQUIRE(succeeds(in_child([&] { must(::execv(path, arguments), "exec"); })));
    expect_message(link.server.qp, buffer.sge());
    link.send();
    must(::execv(path, arguments), "exec");
}

template <class Action>
void on_threads(uint32_t count, Action action) {
    std::vector<std::future<void>> threads;
    threads.reserve(count);
    for (uint32_t index = 0; index < count; ++index)
        threads.push_back(std::async(std::launch::async, action, index));
    for (std::future<void>& thread : threads) thread.get();
}

void threads_share_a_context() {
    const Nic nic;
    on_threads(64, [&](uint32_t index) {
        for (uint32_t round = 0; round < 4; ++round) exchange_messages(nic.pd, index * 4 + round);
        if (index % 8 == 0) use_the_device();
    });
}

// Each posts an atomic, and takes whichever completion comes next.
void threads_share_a_qp() {
    constexpr uint32_t kThreads = 16, kRounds = 64;
    const Nic nic;
    std::vector<uint64_t> words(size_t{kThreads} * kRounds + 1);
    const Mr region = reg_mr(nic.pd, words.data(), words.size() * sizeof words[0]);
    const Link link(nic.pd);
    std::vector<std::atomic<int>> completions(words.size() - 1);
    on_threads(kThreads, [&](uint32_t index) {
        ibv_send_wr add =
            request(IBV_WR_ATOMIC_FETCH_AND_ADD, {number(&words.back()), region->rkey});
        for (add.wr_id = index; add.wr_id < completions.size(); add.wr_id += kThreads) {
            post(link.client.qp, add, sge_of(region.get(), &words[add.wr_id], sizeof words[0]));
            ++completions.at(next_success(link.client.cq).wr_id);
        }
    });
    REQUIRE(std::ranges::all_of(completions, [](int count) { return count == 1; }));
    std::ranges::sort(words);
    for (size_t i = 0; i < words.size(); ++i) REQUIRE(words[i] == i);
}

// The child must find no lock held by a thread that it doesn't have.
void fork_among_threads() {
    const Nic nic;
    std::atomic<bool> done = false;
    on_threads(4, [&](uint32_t index) {
        while (index > 0 && !done) index % 2 ? exchange_messages(nic.pd, index) : use_the_device();
        if (index > 0) return;
        bool all_succeed = true;
        for (int round = 0; round < 40; ++round)
            all_succeed &= succeeds(in_child([&] {
                exchange_messages(nic.pd, round);
                use_the_device();
            }));
        done = true;
        REQUIRE(all_succeed);
    });
}

// For a sanitizer to catch.
void use_after_free() {
    const Nic nic;
    const Buffer registered(nic.pd, 1);
    const volatile uint8_t* volatile freed = pattern(2).data();
    std::printf("%d\n", *freed);  // NOLINT(clang-analyzer-cplusplus.NewDelete)
}

const Table kCases{
    {"plain", use_the_device},
    {"fork", fork_after_registering},
    {"orphan", child_outlives_parent},
    {"exec", spawn_and_exec},
    {"threads", threads_share_a_context},
    {"shared-qp", threads_share_a_qp},
    {"fork-among-threads", fork_among_threads},
    {"use-after-free", use_after_free},
};

}  // namespace

int main(int argc, char** argv) { return run(kCases, argc, argv); }
