// An open device: the connection to the daemon, and the memory shared with it.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "abi/commands.hpp"
#include "abi/memory.hpp"
#include "base/mapping.hpp"
#include "base/rate_limit.hpp"
#include "verbs/connection.hpp"
#include "verbs/entry.hpp"
#include "verbs/registrations.hpp"
#include "verbs/waiting.hpp"

namespace uroce::verbs {

// Lives as long as the process, so that lists and contexts need not count references.
struct Device : ibv_device {
    using Base = ibv_device;
    // The stock providers' direct verbs look here to see whether a device is theirs.
    std::array<void*, 16> zeroes{};
    std::string socket;
    __be64 guid = 0;
    Device* next_known = nullptr;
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
    // These connect anew in a forked child, or if the program has closed our descriptors.
    Connection& connection();
    void keep_connected() {
        status_of([&] { connection(); });
    }
    // Neither allocates nor throws, and so cannot connect anew.
    template <class Command>
    std::optional<typename Command::Reply> try_call(const Command& command) {
        Connection& connection = *connection_.load();
        if (is_dead() || !connection.is_usable()) return std::nullopt;
        typename Command::Reply reply{};
        abi::Exchange exchange(std::as_writable_bytes(std::span(&reply, 1)));
        connection.exchange(exchange, Command::kOp, std::as_bytes(std::span(&command, 1)));
        return exchange.error() ? std::nullopt : std::optional(reply);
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
    abi::Ring map(const abi::RingLayout& ring);

    // Too large for a small stack.
    std::unique_ptr<abi::QueryGids::Reply> gids();
    abi::QueryGids::Entry gid(uint32_t port, uint32_t index);

    void ring(unsigned worker, uint32_t qpn);
    // 0, unless a fault rule says otherwise.
    int consult(abi::Post post) {
        if (!doorbells_[0].posts_may_fail.load(std::memory_order_relaxed)) return 0;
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

    bool is_dead() const {
        return dead_.load(std::memory_order_relaxed) || !life_sign_.as<abi::LifeSign>().is_alive();
    }
    void mark_dead() { dead_ = true; }

    // True if it waited, and the caller must look again.
    bool wait_after_empty_poll(const void* cq) const {
        return !workers_never_yield_ && Waiting::of_this_thread().after_empty_poll(cq, doorbells_);
    }

    // Null in a forked child, until its first command.
    Registrations* registrations_if_any() const {
        return registrations_.load(std::memory_order_acquire);
    }
    // Copies a small message out of its completion, which is being polled.
    void scatter(const abi::Cqe& entry) {
        const Registrations* registered = registrations_if_any();
        if (!registered || !registered->scatter(entry)) scatter_with_care(entry);
    }
    bool gather(const ibv_sge& sge, uint8_t* to) const {
        const Registrations* registered = registrations_if_any();
        return registered && registered->gather(sge, to);
    }

    // In a forked child, before anything else runs.
    void forget_parent();

    GuestFd async_events;
    std::atomic<bool> fatal_reported = false;
    // For threads that wait on a channel, which a program need not destroy first.
    const std::shared_ptr<std::atomic<bool>> is_closed = std::make_shared<std::atomic<bool>>();

    // The ProcessLock guards the list. Whoever finds the context there counts as a visitor
    // until done with it.
    Context* next_open = nullptr;
    std::atomic<unsigned> visitors = 0;

private:
    std::vector<Fd> exchange(abi::Op op, std::span<const std::byte> request,
                             std::span<const int> sent, std::span<std::byte> reply);
    // Replaces the connection, unless another thread has.
    Connection& rejoin(const Connection& useless);
    void release();
    int report(int error, fmt::string_view format, fmt::format_args args);
    [[gnu::cold]] void scatter_with_care(const abi::Cqe& entry);

    abi::Token token_{};
    const uint64_t forks_before_ = fork_count();
    std::span<abi::Doorbell> doorbells_;
    bool workers_never_yield_ = false;
    Mapping life_sign_;
    std::atomic<bool> dead_ = false;

    // These own what they point to. They change by one store, which a fork cannot cut in two.
    std::atomic<Connection*> connection_ = nullptr;
    std::atomic<Registrations*> registrations_ = nullptr;
    std::array<std::atomic<Mapping*>, abi::kMaxChunks> chunks_{};

    std::mutex rejoin_lock_;
    std::mutex reports_lock_;
    RateLimit reports_;
};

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
