// A client that takes a great deal, or all that it can get.
#pragma once

#include <rdma/rdma_cma.h>
#include <sys/resource.h>

#include <cstring>
#include <future>
#include <numeric>

#include "rig.hpp"

namespace trust_check {

// Calls `take` until it gives null. The objects are left for the daemon to clean up.
template <class Take>
void exhaust(Take take) {
    rlimit descriptors{};
    ::getrlimit(RLIMIT_NOFILE, &descriptors);
    descriptors.rlim_cur = descriptors.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &descriptors);
    size_t count = 0;
    while (take()) ++count;
    fmt::print("took {}, then {}\n", count, ::strerrorname_np(errno));
    hold();
}

inline ibv_qp* try_qp(const End& end) {
    ibv_qp_init_attr attributes{
        .send_cq = end.cq.get(), .recv_cq = end.cq.get(), .cap = {1, 0, 1}, .qp_type = IBV_QPT_RC};
    return ibv_create_qp(end.pd.get(), &attributes);
}

// Through two contexts, which together get no more than one.
inline void all_qps() {
    Pair pair;
    hold();
    bool ours = false;
    exhaust([&] { return try_qp((ours = !ours) ? pair.us : pair.peer); });
    pair.require_working();
}

inline void all_channels() {
    Pair pair;
    exhaust([&] { return ibv_create_comp_channel(pair.us.context.get()); });
    pair.require_working();
}

inline void all_contexts() {
    Pair pair;
    exhaust([&] { return ibv_open_device(pair.us.context->device); });
    pair.require_working();
}

inline void all_cm_channels() {
    Pair pair;
    exhaust(rdma_create_event_channel);
    pair.require_working();
}

class Stopwatch {
public:
    Stopwatch() { hold(); }
    void report() const {
        fmt::print("set up in {} s\n",
                   std::chrono::duration<double>(uroce::Clock::now() - start_).count());
    }

private:
    uroce::Time start_ = uroce::Clock::now();
};

// Every slot of every queue is used, so that all of their memory counts.
inline void many_qps(size_t count) {
    constexpr uint32_t kDepth = 16;
    End end;
    auto* words = reinterpret_cast<uint64_t*>(end.bytes.data());
    std::vector<Qp> qps;
    const Stopwatch stopwatch;
    while (qps.size() < count) {
        for (int side = 0; side < 2; ++side)
            qps.push_back(
                create_qp(end.pd.get(), end.cq.get(), IBV_QPT_RC, {kDepth, kDepth, 1, 1}));
        connect_pair(qps.back().get(), qps.end()[-2].get(), kPath);
    }
    stopwatch.report();

    constexpr size_t kAtOnce = 32;
    for (size_t first = 0; first < qps.size(); first += kAtOnce) {
        const size_t messages = std::min(kAtOnce, qps.size() - first) * kDepth;
        const auto word = [&](size_t index) { return part_of(end.region, index * 8, 8); };
        std::iota(words, words + messages, first * kDepth);
        for (size_t i = 0; i < messages; ++i)
            receive_into(qps[first + (i / kDepth ^ 1)], word(messages + i));
        for (size_t i = 0; i < messages; ++i) post(qps[first + i / kDepth], IBV_WR_SEND, word(i));
        for (size_t i = 0; i < 2 * messages; ++i) expect(end.cq, IBV_WC_SUCCESS, "a message");
        require(std::equal(words, words + messages, words + messages), "each message finds its QP");
    }
    hold();
    ::_exit(0);
}

inline void many_mrs(size_t count) {
    Pair pair;
    std::vector<uint64_t> words(count, UINT64_MAX);
    std::vector<Mr> regions;
    regions.reserve(count);
    const Stopwatch stopwatch;
    for (uint64_t& word : words) regions.push_back(pair.peer.add(&word, sizeof word));
    stopwatch.report();

    constexpr size_t kAtOnce = 128;
    auto* source = reinterpret_cast<uint64_t*>(pair.us.bytes.data());
    for (size_t first = 0; first < count; first += kAtOnce) {
        const size_t size = std::min(kAtOnce, count - first);
        std::iota(source, source + size, first);
        for (size_t i = 0; i < size; ++i)
            post(pair.us.qp, IBV_WR_RDMA_WRITE, part_of(pair.us.region, i * 8, 8),
                 part_of(regions[first + i], 0, 8));
        for (size_t i = 0; i < size; ++i) expect(pair.us.cq, IBV_WC_SUCCESS, "a WRITE");
        require(std::equal(source, source + size, &words[first]), "each WRITE finds its region");
    }
    hold();
    ::_exit(0);
}

// In a ring, each sends its number to the next.
inline void many_clients(size_t count) {
    const std::vector<Line> lines(count);
    std::vector<pid_t> children;
    std::vector<Endpoint> endpoints;
    const Stopwatch stopwatch;
    for (size_t index = 0; index < count; ++index) {
        children.push_back(spawn([&] {
            const Fd& line = lines[index].child;
            End end;
            const Qp inbound = create_qp(end.pd.get(), end.cq.get());
            say(line, end.endpoint());
            say(line, Endpoint{end.endpoint().gid, inbound->qp_num});
            connect(end.qp.get(), hear<Endpoint>(line), kPath);
            connect(inbound.get(), hear<Endpoint>(line), kPath);
            receive_into(inbound, part_of(end.region, kPage, kPage));
            say(line);
            hear(line);
            std::fill_n(end.bytes.begin(), kPage, index);
            post(end.qp, IBV_WR_SEND, end.first(kPage));
            expect(end.cq, IBV_WC_SUCCESS, "a message");
            expect(end.cq, IBV_WC_SUCCESS, "a message");
            require(is_all(&end.bytes[kPage], kPage, (index + count - 1) % count),
                    "the neighbour's bytes arrive");
            say(line);
            hear(line);
        }));
        for (int qp = 0; qp < 2; ++qp) endpoints.push_back(hear<Endpoint>(lines[index].parent));
    }
    for (size_t index = 0; index < count; ++index) {
        say(lines[index].parent, endpoints[(index + 1) % count * 2 + 1]);
        say(lines[index].parent, endpoints[(index + count - 1) % count * 2]);
        hear(lines[index].parent);
    }
    stopwatch.report();
    for (const Line& line : lines) say(line.parent);
    for (const Line& line : lines) hear(line.parent);
    hold();
    for (const Line& line : lines) say(line.parent);
    for (const pid_t child : children) require(wait_status(child) == 0, "each client succeeds");
}

// One WRITE, SEND and READ of `size` bytes. Another QP's request, posted later, overtakes each.
inline void long_messages(size_t size) {
    Pair pair;
    Pair other;
    const auto block = [&] { return std::span(reinterpret_cast<uint64_t*>(map(size)), size / 8); };
    const std::span ours = block();
    const std::span theirs = block();
    const Mr local = pair.us.add(ours.data(), size);
    const Mr remote = pair.peer.add(theirs.data(), size);
    receive_into(pair.peer.qp, part_of(remote, 0, size));
    for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_SEND, IBV_WR_RDMA_READ}) {
        const std::span source = opcode == IBV_WR_RDMA_READ ? theirs : ours;
        std::iota(source.begin(), source.end(), uint64_t{opcode + 1U} << 56);
        post(pair.us.qp, opcode, part_of(local, 0, size), part_of(remote, 0, size));
        size_t overtaken = 0;
        ibv_wc done{};
        for (; ibv_poll_cq(pair.us.cq.get(), 1, &done) == 0; ++overtaken) other.require_working();
        require(done.status == IBV_WC_SUCCESS, "a long message completes");
        require(std::memcmp(ours.data(), theirs.data(), size) == 0, "a long message is whole");
        fmt::print("overtaken {} times\n", overtaken);
    }
}

// Keeps deep queues full until the test has seen enough.
inline void flood(size_t qps) {
    const std::vector<Pair> pairs(qps);
    auto enough = std::async(std::launch::async, hold);
    const auto write = [](const Pair& pair) {
        post(pair.us.qp, IBV_WR_RDMA_WRITE, pair.us.first(End::kSize), pair.peer.first(0));
    };
    for (const Pair& pair : pairs)
        for (int i = 0; i < 127; ++i) write(pair);
    while (enough.wait_for(0s) == std::future_status::timeout) {
        for (const Pair& pair : pairs) {
            write(pair);
            expect(pair.us.cq, IBV_WC_SUCCESS, "a WRITE");
        }
    }
}

}  // namespace trust_check
