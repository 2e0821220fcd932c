// An open device: the connection to the daemon, and the memory shared with it.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "abi/commands.hpp"
#include "abi/socket.hpp"
#include "base/mapping.hpp"
#include "base/rate_limit.hpp"
#include "verbs/entry.hpp"
#include "verbs/readable_regions.hpp"

namespace uroce::verbs {

struct Cq;

// Lives as long as the process, so that lists and contexts need not count references.
struct Device : ibv_device {
    using Base = ibv_device;
    // The stock providers' direct verbs look here to see whether a device is theirs.
    std::array<void*, 16> zeroes{};
    std::string socket;
    __be64 guid = 0;
};

class Context : public verbs_context {
public:
    explicit Context(Device& device);
    Context(const Context&) = delete;
    ~Context();
    static Context& of(ibv_context* context) {
        return *static_cast<Context*>(verbs_get_ctx(context));
    }

    template <class Command>
    typename Command::Reply call(const Command& command, std::span<const int> sent = {},
                                 std::vector<Fd>* received = nullptr) {
        typename Command::Reply reply{};
        std::vector<Fd> descriptors = exchange(Command::kOp, std::as_bytes(std::span(&command, 1)),
                                               sent, std::as_writable_bytes(std::span(&reply, 1)));
        if (received) *received = std::move(descriptors);
        return reply;
    }
    // Succeeds once the daemon has gone, so that programs can still clean up.
    abi::Destroy::Reply destroy(abi::Handle handle);

    // Handles are private to a context, so another's could name the wrong object. 0 for null.
    template <class Object>
    abi::Handle handle_of(const Object* object) {
        if (object && object->context != &context)
            reject(EINVAL, "a PD, CQ or SRQ belongs to another context than the new object");
        return object ? object->handle : 0;
    }

    uint8_t* map(abi::Location location);
    abi::Ring map(const abi::RingLayout& ring) {
        return ring.capacity ? abi::Ring(map(ring.location), ring) : abi::Ring();
    }
    abi::QueryGids::Entry gid(uint32_t port, uint32_t index);

    std::span<const abi::Doorbell> workers() const { return {doorbells_, wake_events_.size()}; }
    void ring(unsigned worker, uint32_t qpn);
    // 0, unless a fault rule says otherwise.
    int consult(abi::Post post) {
        if (!doorbells_->posts_may_fail.load(std::memory_order_relaxed)) return 0;
        return status_of([&] { call(abi::Consult{post}); });
    }

    // Explains a failure that only this side knows of, and returns `error`.
    template <class... Args>
    [[gnu::cold, gnu::noinline]] int refuse(int error, fmt::format_string<Args...> format,
                                            const Args&... args) {
        return report(error, format, fmt::make_format_args(args...));
    }
    template <class... Args>
    [[noreturn]] void reject(int error, fmt::format_string<Args...> format, const Args&... args) {
        throw Error(report(error, format, fmt::make_format_args(args...)), "");
    }

    bool is_dead() const { return dead_.load(std::memory_order_relaxed); }
    void mark_dead() { dead_ = true; }
    // True if it waited, and the caller must look again.
    bool wait_after_empty_poll(const void* cq);

    // Copies a small message out of its completion, which is being polled.
    void scatter(const abi::Cqe& entry) {
        std::memcpy(reinterpret_cast<void*>(entry.target.address), entry.payload, entry.byte_len);
    }
    // Where a post may read these bytes by itself, or null if it must leave that to the worker.
    const uint8_t* find_readable(const ibv_sge& sge) const { return readable.find(sge); }

    ReadableRegions readable;
    std::atomic<bool> fatal_reported = false;

private:
    static void prepare_fork();
    static void resume_parent();
    static void resume_child();

    std::vector<Fd> exchange(abi::Op op, std::span<const std::byte> request,
                             std::span<const int> sent, std::span<std::byte> reply);
    // In the order in which they may be taken.
    std::array<std::mutex*, 2> locks() { return {&chunks_lock_, &command_lock_}; }
    void look_for_daemon();
    Fd connect();
    void rejoin();
    int report(int error, fmt::string_view format, fmt::format_args args);

    std::mutex command_lock_;
    Fd connection_;
    Fd async_events_;
    abi::ContextToken token_{};
    std::mutex chunks_lock_;
    std::array<Mapping, abi::kMaxChunks> chunks_;
    abi::Doorbell* doorbells_ = nullptr;
    std::vector<Fd> wake_events_;
    RateLimit reports_;
    std::atomic<bool> dead_ = false;
    std::atomic<long> last_look_ = 0;
};

// Waits for one, unless the descriptor is non-blocking. With `none`, errno says why.
enum class Read : uint8_t { event, none, daemon_gone };
Read read_event(int descriptor, abi::Event& event);

// Blocks until the program has acknowledged that many, as destroying an object must.
void await_acknowledgements(pthread_mutex_t& mutex, pthread_cond_t& condition,
                            const uint32_t& acknowledged, uint32_t wanted);
void acknowledge(pthread_mutex_t& mutex, pthread_cond_t& condition, uint32_t& acknowledged,
                 uint32_t count);

// Each file fills in its part of the tables that verbs.h calls through.
void add_cq_ops(Context& context);
void add_domain_ops(Context& context);
void add_memory_ops(Context& context);
void add_post_ops(Context& context);
void add_qp_ops(Context& context);
void add_query_ops(Context& context);
void add_srq_ops(Context& context);

}  // namespace uroce::verbs
