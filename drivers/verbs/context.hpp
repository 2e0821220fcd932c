// An open device: the connection to the daemon, and the memory shared with it.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <atomic>
#include <exception>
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
#include "verbs/event_gate.hpp"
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
    // Also frees it, unless a visitor stays.
    void close();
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
    // Connects anew in a forked child, or if the program has closed our descriptors.
    void keep_connected() {
        status_of([&] { connection(); });
    }
    shim::OpenFile spare_maps() const { return connection_.load()->spare_maps(); }
    // Neither allocates nor throws, and so cannot connect anew.
    template <class Command>
    std::optional<typename Command::Reply> try_call(const Command& command) {
        return is_dead() ? std::nullopt : connection_.load()->try_call(command);
    }

    // Succeeds once the daemon has gone, so that programs can still clean up.
    abi::Destroy::Reply destroy(abi::Handle handle);
    // Then the events of the object must be acknowledged: as many as the daemon says were `read`,
    // or with the daemon gone, as many as were `handed_out`, which the gate guards.
    void await(Acknowledgements acknowledged, uint32_t read, const uint32_t& handed_out) const;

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
    [[gnu::cold, gnu::noinline]] int fail_verb(int error, fmt::format_string<Args...> format,
                                               const Args&... args) {
        return report(error, format, fmt::make_format_args(args...));
    }
    template <class... Args>
    [[noreturn]] void reject(int error, fmt::format_string<Args...> format, const Args&... args) {
        throw Error(report(error, format, fmt::make_format_args(args...)), "");
    }

    bool is_dead() const {
        return dead_.load(std::memory_order_relaxed) || !daemon().life_sign.is_alive();
    }
    void mark_dead() { dead_ = true; }

    // True if it waited, and the caller must look again.
    bool wait_after_empty_poll(const void* cq) const {
        return !workers_never_yield_ &&
               Waiting::of_this_thread().after_empty_poll(cq, doorbells_, daemon());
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

    shim::OwnedFile async_events;
    const std::shared_ptr<EventGate> gate = std::make_shared<EventGate>();
    bool fatal_reported = false;  // under the gate's lock

    // The ProcessLock guards the list. Whoever finds the context there counts as a visitor
    // until done with it.
    Context* next_open = nullptr;
    std::atomic<unsigned> visitors = 0;

private:
    ~Context() { release(); }

    std::vector<Fd> exchange(abi::Op op, std::span<const std::byte> request,
                             std::span<const int> sent, std::span<std::byte> reply);
    Connection& connection();
    // Replaces the connection, unless another thread has.
    Connection& rejoin(const Connection& useless);
    void leave_daemon();
    void release();
    const abi::DaemonPage& daemon() const { return daemon_page_.as<abi::DaemonPage>(); }
    int report(int error, fmt::string_view format, fmt::format_args args);
    [[gnu::cold]] void scatter_with_care(const abi::Cqe& entry);

    abi::Token token_{};
    const uint64_t forks_before_ = fork_count();
    std::span<abi::Doorbell> doorbells_;
    bool workers_never_yield_ = false;
    Mapping daemon_page_;
    std::atomic<bool> dead_ = false;

    // These own what they point to. They change by one store, which a fork cannot cut in two.
    std::atomic<Connection*> connection_ = nullptr;
    std::atomic<Registrations*> registrations_ = nullptr;
    std::array<std::atomic<Mapping*>, abi::kMaxChunks> chunks_{};

    std::mutex rejoin_lock_;
    std::mutex reports_lock_;
    RateLimit reports_;
};

// Has the daemon destroy a new object again if the verb goes on to fail, as it may for lack of
// memory or a descriptor. The object would keep its PD and CQs busy.
class DestroyOnFailure {
public:
    DestroyOnFailure(Context& context, abi::Handle handle) : context_(context), handle_(handle) {}
    DestroyOnFailure(const DestroyOnFailure&) = delete;
    ~DestroyOnFailure() {
        if (std::uncaught_exceptions() > exceptions_) context_.try_call(abi::Destroy{handle_});
    }

private:
    Context& context_;
    const abi::Handle handle_;
    const int exceptions_ = std::uncaught_exceptions();
};

// ask(size) has the daemon move a queue, and adopt(size, reply) maps it. If only that fails, the
// queue must move back, to the place that it has just left.
template <class Ask, class Adopt>
void resize_queue(uint32_t size, uint32_t old_size, Ask ask, Adopt adopt) {
    const auto moved = ask(size);
    try {
        adopt(size, moved);
    } catch (...) {
        adopt(old_size, ask(old_size));
        throw;
    }
}

// Each file fills in its part of the tables that verbs.h calls through.
void add_cq_ops(Context& context);
void add_domain_ops(Context& context);
void add_memory_ops(Context& context);
void add_post_ops(Context& context);
void add_qp_ops(Context& context);
void add_query_ops(Context& context);
void add_srq_ops(Context& context);

}  // namespace uroce::verbs
