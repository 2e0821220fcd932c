// What the cases share.
#pragma once

#include <dlfcn.h>
#include <sys/syscall.h>

#include <array>
#include <atomic>
#include <fstream>
#include <functional>
#include <future>
#include <thread>

#include "../pages.hpp"
#include "../verbs_features/fixture.hpp"

namespace guest_check {

using namespace cases;
using namespace features;
using namespace pages;
using namespace std::chrono_literals;
using uroce::check;
using uroce::Fd;

Table lost_memory_cases();
Table kept_memory_cases();
Table shared_memory_cases();
Table copy_cases();
Table lifetime_cases();
Table process_life_cases();
Table polling_cases();
Table cost_cases();
Table stopped_thread_cases();

// Large enough for malloc to give it a mapping of its own.
inline constexpr size_t kBlock = 256 * kPage;
// Payloads of these sizes take different ways to and from memory.
inline constexpr std::array kSizes{8U, 64U, 256U, kSize};

// The C library's own, which no preloaded library stands before.
inline const auto raw_syscall =
    reinterpret_cast<long (*)(long, ...)>(::dlsym(::dlopen("libc.so.6", RTLD_LAZY), "syscall"));

inline void fill(uint8_t* at, const Bytes& bytes) { std::ranges::copy(bytes, at); }

inline bool holds(const uint8_t* at, const Bytes& bytes) {
    return std::equal(bytes.begin(), bytes.end(), at);
}

inline void require_status(ibv_wc_status status, ibv_wc_status wanted, std::string_view what,
                           uint32_t size) {
    if (status != wanted)
        uroce::fail(EPROTO, "{} of {} bytes ended with '{}', not '{}'", what, size,
                    ibv_wc_status_str(status), ibv_wc_status_str(wanted));
}

// Each way in which the NIC can use the memory at one address of a region. Each has a connection
// of its own, since a refusal ends that.
class Probe {
public:
    Probe(const ibv_mr* region, const void* address)
        : region_(region), address_(address), other_(region->pd, 0) {}

    void write(const Bytes& bytes, ibv_wc_status wanted = IBV_WC_SUCCESS) {
        run("a WRITE", request(IBV_WR_RDMA_WRITE, remote()), other_with(bytes), wanted);
    }
    void receive(const Bytes& bytes) {
        const Link link(region_->pd);
        expect_message(link.server.qp, local(kSize));
        require_status(perform(link.client.qp, link.message(), other_with(bytes)), IBV_WC_SUCCESS,
                       "a SEND to it", bytes.size());
        REQUIRE(next_success(link.server.cq).byte_len == bytes.size());
    }
    void read_into(const Bytes& bytes) {
        run("a READ into it", request(IBV_WR_RDMA_READ, other_.remote()),
            local(other_with(bytes).length), IBV_WC_SUCCESS);
    }
    // `word` is what the atomic fetches.
    void fetch_into(const Bytes& word) {
        run("an atomic's result", request(IBV_WR_ATOMIC_FETCH_AND_ADD, other_.remote()),
            local(other_with(word).length), IBV_WC_SUCCESS);
    }

    // These return what came out of the memory, and zeroes if nothing did.
    Bytes read(uint32_t size, ibv_wc_status wanted = IBV_WC_SUCCESS) {
        run("a READ", request(IBV_WR_RDMA_READ, remote()), other_with(Bytes(size)), wanted);
        return arrived(size);
    }
    Bytes send(uint32_t size, ibv_wc_status wanted = IBV_WC_SUCCESS) {
        run("a WRITE from it", request(IBV_WR_RDMA_WRITE, other_.remote()),
            local(other_with(Bytes(size)).length), wanted);
        return arrived(size);
    }
    Bytes add_one(ibv_wc_status wanted = IBV_WC_SUCCESS) {
        run("an atomic", request(IBV_WR_ATOMIC_FETCH_AND_ADD, remote()), other_with(Bytes(8)),
            wanted);
        return arrived(8);
    }

private:
    Remote remote() const { return {number(address_), region_->rkey}; }
    ibv_sge local(uint32_t size) const { return sge_of(region_, address_, size); }
    ibv_sge other_with(const Bytes& bytes) {
        fill(other_.bytes.data(), bytes);
        return other_.sge(bytes.size());
    }
    Bytes arrived(uint32_t size) const { return {other_.bytes.data(), other_.bytes.data() + size}; }
    void run(std::string_view what, const ibv_send_wr& wr, ibv_sge sge, ibv_wc_status wanted) {
        require_status(perform(Link(region_->pd).client.qp, wr, sge), wanted, what, sge.length);
    }

    const ibv_mr* region_;
    const void* address_;
    Buffer other_;
};

// The region has kSize bytes at `address`, which hold `before`. Returns what they hold afterwards.
inline Bytes require_live(const ibv_mr* region, const void* address, const Bytes& before) {
    Probe probe(region, address);
    REQUIRE(probe.read(kSize) == before);
    for (const uint32_t size : kSizes) {
        probe.write(pattern(size, size));
        REQUIRE(probe.send(size) == pattern(size, size));
        probe.receive(pattern(size + 1, size));
        REQUIRE(probe.read(size) == pattern(size + 1, size));
        probe.read_into(pattern(size + 2, size));
        REQUIRE(probe.send(size) == pattern(size + 2, size));
    }
    probe.fetch_into(Bytes(8));
    REQUIRE(probe.add_one() == Bytes(8));
    Bytes after = pattern(kSize + 2);
    const uint64_t word = 1;
    std::memcpy(after.data(), &word, sizeof word);
    return after;
}

// The same, for memory that the program sees at `view`.
inline void require_live_at(const ibv_mr* region, const void* address, uint8_t* view) {
    fill(view, pattern(1));
    REQUIRE(holds(view, require_live(region, address, pattern(1))));
}

inline void write_in_every_way(const ibv_mr* region, const void* address) {
    Probe probe(region, address);
    for (const uint32_t size : kSizes) {
        probe.write(pattern(size, size));
        probe.receive(pattern(size, size));
        probe.read_into(pattern(size, size));
    }
    probe.fetch_into(pattern(8, 8));
}

inline void require_unreadable(const ibv_mr* region, const void* address) {
    Probe probe(region, address);
    for (const uint32_t size : kSizes) {
        REQUIRE(probe.read(size, IBV_WC_REM_ACCESS_ERR) == Bytes(size));
        REQUIRE(probe.send(size, IBV_WC_LOC_PROT_ERR) == Bytes(size));
    }
    REQUIRE(probe.add_one(IBV_WC_REM_ACCESS_ERR) == Bytes(8));
}

// Gives the kSize bytes at `address` a new owner. It goes past libc and replaces no mapping, so
// that nothing can take it for the loss itself.
inline void reuse(uint8_t* address) {
    if (raw_syscall(SYS_mmap, address, kSize, kReadWrite, kPrivate | MAP_FIXED_NOREPLACE, -1, 0) <
        0)
        REQUIRE(errno == EEXIST);
    fill(address, pattern(77));
}

inline bool is_as_reused(const uint8_t* address) { return holds(address, pattern(77)); }

// The region has just lost the kSize bytes at `address`.
inline void require_lost(const ibv_mr* region, uint8_t* address) {
    reuse(address);
    write_in_every_way(region, address);
    REQUIRE(is_as_reused(address));
    require_unreadable(region, address);
    REQUIRE(is_as_reused(address));
}

// Registers new memory, and uses it in every way.
inline void require_working(ibv_pd* pd) {
    Buffer buffer(pd, 1);
    require_live_at(buffer.region.get(), buffer.bytes.data(), buffer.bytes.data());
}

// Repeats a step on another thread, at least once, until finish().
class Background {
public:
    explicit Background(const std::function<void()>& step)
        : thread_(std::async(std::launch::async, [this, step] {
              do step();
              while (!stop_);
          })) {}
    ~Background() { stop_ = true; }

    // Throws what the step threw.
    void finish() {
        stop_ = true;
        thread_.get();
    }

private:
    std::atomic<bool> stop_ = false;
    std::future<void> thread_;
};

// Unlike wait_completion, it makes no system call.
inline void spin_for_success(ibv_cq* cq) {
    ibv_wc completion{};
    while (check(ibv_poll_cq(cq, 1, &completion), "poll a CQ") == 0) continue;
    REQUIRE(completion.status == IBV_WC_SUCCESS);
}

// Runs an action on a new thread with a stack of this size, and waits for the thread to end.
inline void on_stack_of(size_t size, const std::function<void()>& action) {
    std::packaged_task<void()> task(action);
    pthread_attr_t attributes;
    must(::pthread_attr_init(&attributes), "make thread attributes");
    must(::pthread_attr_setstacksize(&attributes, size), "size a stack");
    // So that no large frame can step over it.
    must(::pthread_attr_setguardsize(&attributes, kBlock), "size a stack's guard");
    const auto start = [](void* argument) -> void* {
        (*static_cast<decltype(task)*>(argument))();
        return nullptr;
    };
    pthread_t thread{};
    must(::pthread_create(&thread, &attributes, start, &task), "start a thread");
    must(::pthread_join(thread, nullptr), "join a thread");
    task.get_future().get();
}

// `state` is as ps shows it: S for asleep, Z for ended.
inline void await_thread_state(pid_t thread, char state) {
    for (std::string line;; std::this_thread::sleep_for(1ms)) {
        REQUIRE(std::getline(std::ifstream(fmt::format("/proc/self/task/{}/stat", thread)), line));
        if (line.at(line.rfind(')') + 2) == state) return;
    }
}

}  // namespace guest_check
