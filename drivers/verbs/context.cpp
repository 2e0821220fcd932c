#include "verbs/context.hpp"

#include "sched/thread.hpp"
#include "sched/waits.hpp"
#include "shim/saved_errno.hpp"
#include "verbs/mappings.hpp"

namespace uroce::verbs {

Context::Context(Device& device) : verbs_context{} {
    sz = sizeof(verbs_context);
    context.device = &device;
    context.abi_compat = __VERBS_ABI_IS_EXTENDED;
    context.num_comp_vectors = abi::kMaxWorkers;
    for (const auto add : {add_cq_ops, add_domain_ops, add_memory_ops, add_post_ops, add_qp_ops,
                           add_query_ops, add_srq_ops})
        add(*this);

    abi::OpenDevice request{.run = abi::run_from_environment()};
    std::memcpy(request.device, device.name, sizeof request.device);
    connection_ = new Connection(device.socket);
    try {
        abi::OpenDevice::Reply reply{};
        std::vector<Fd> files = connection_.load()->enter(request, reply);
        token_ = reply.token;
        workers_never_yield_ = reply.workers_never_yield;
        async_events = shim::OwnedFile(shim::move_aside(std::move(files[abi::kAsyncEvents])));
        daemon_page_ = Mapping(files[abi::kLifeSign].get(), sizeof(abi::DaemonPage), PROT_READ);
        registrations_ = new Registrations(files[abi::kMemoryStatus]);
        doorbells_ = {reinterpret_cast<abi::Doorbell*>(map(reply.doorbells)), reply.workers};
    } catch (...) {
        leave_daemon();
        release();
        throw;
    }
    context.cmd_fd = connection_.load()->descriptor();
    context.async_fd = async_events.fd();

    const ProcessLock lock;
    next_open = lock.first_context();
    std::atomic_signal_fence(std::memory_order_release);
    lock.first_context() = this;
}

void Context::close() {
    {
        const ProcessLock lock;
        Context** link = &lock.first_context();
        while (*link != this) link = &(*link)->next_open;
        *link = next_open;
    }
    // A signal handler may have interrupted a visitor, and then jumped away or called this.
    const Time deadline = Clock::now() + std::chrono::seconds(1);
    for (unsigned looks = 0; visitors > 0 && Clock::now() < deadline; ++looks)
        sched::perform(sched::kForOtherThread.after(looks));
    // A child that never used the context has nothing to leave.
    if (registrations_if_any()) keep_connected();
    leave_daemon();
    if (visitors == 0) delete this;
}

void Context::leave_daemon() {
    // First, so that a thread that waits for events can tell this from the daemon's end.
    {
        const std::scoped_lock lock(gate->lock);
        gate->context_is_closed = true;
    }
    connection_.load()->try_call(abi::CloseContext{fork_count() != forks_before_});
}

void Context::release() {
    delete connection_;
    delete registrations_;
    for (const Mapping* chunk : chunks_) delete chunk;
}

void Context::forget_parent() {
    // Another thread may have been changing them, so they can be neither used nor freed. They stay
    // within a leak checker's sight.
    if (Registrations* inherited = registrations_.exchange(nullptr)) inherited->abandon();
    visitors = 0;
    new (&rejoin_lock_) std::mutex;
    new (&reports_lock_) std::mutex;
    new (&gate->lock) std::mutex;
}

Connection& Context::connection() {
    Connection& current = *connection_;
    return current.is_usable() && registrations_if_any() ? current : rejoin(current);
}

Connection& Context::rejoin(const Connection& useless) {
    const InsideShim inside;
    const std::scoped_lock lock(rejoin_lock_);
    if (connection_ != &useless) return *connection_;
    try {
        auto connection = std::make_unique<Connection>(ours<Device>(context.device).socket);
        abi::Empty reply;
        const std::vector<Fd> files = connection->enter(abi::JoinContext{token_}, reply);
        if (!registrations_) registrations_ = new Registrations(files[abi::kMemoryStatus]);
        context.cmd_fd = connection->descriptor();
        connection->earlier.reset(connection_);
        connection_ = connection.release();
    } catch (const Error& error) {
        if (error.code() == ENODEV) mark_dead();
        throw;
    }
    // An inherited one has kept the context alive until now, even if the parent has ended. Any
    // other may be in use by a thread that has yet to notice.
    if (Connection& earlier = *connection_.load()->earlier; earlier.is_inherited()) earlier.close();
    return *connection_;
}

std::vector<Fd> Context::exchange(abi::Op op, std::span<const std::byte> request,
                                  std::span<const int> sent, std::span<std::byte> reply) {
    if (!is_dead()) {
        abi::Exchange exchange(reply);
        connection().exchange(exchange, op, request, sent);
        if (exchange.error() != ECONNRESET) return exchange.take();
        mark_dead();
    }
    fail(EIO, "the daemon has gone");
}

abi::Destroy::Reply Context::destroy(abi::Handle handle) {
    try {
        return call(abi::Destroy{handle});
    } catch (const Error&) {
        if (!is_dead()) throw;
    }
    return {};
}

void Context::await(Acknowledgements acknowledged, uint32_t read,
                    const uint32_t& handed_out) const {
    // An event that has been read is never handed out if the daemon dies just then.
    while (!is_dead())
        if (acknowledged.await(read)) return;
    {
        const std::scoped_lock lock(gate->lock);
        read = handed_out;
    }
    while (!acknowledged.await(read)) continue;
}

uint8_t* Context::map(abi::Location location) {
    std::atomic<Mapping*>& chunk = chunks_.at(location.chunk);
    if (!chunk) {
        std::vector<Fd> files;
        const auto reply = call(abi::MapChunk{location.chunk}, {}, &files);
        auto* mapping = new Mapping(map_daemon_memory(files.at(0).get(), reply.size));
        if (Mapping* none = nullptr; !chunk.compare_exchange_strong(none, mapping)) delete mapping;
    }
    return chunk.load()->data() + location.offset;
}

abi::Ring Context::map(const abi::RingLayout& ring) {
    if (ring.capacity == 0) return {};
    uint8_t* memory = map(ring.location);
    return {memory, ring};
}

std::unique_ptr<abi::QueryGids::Reply> Context::gids() {
    auto table = std::make_unique<abi::QueryGids::Reply>();
    const abi::QueryGids request;
    exchange(request.kOp, std::as_bytes(std::span(&request, 1)), {},
             std::as_writable_bytes(std::span(table.get(), 1)));
    return table;
}

abi::QueryGids::Entry Context::gid(uint32_t port, uint32_t index) {
    if (port != 1) reject(EINVAL, "query GID: port_num is {}; the only port is 1", port);
    if (index >= abi::kMaxGids)
        reject(EINVAL, "query GID: index {} is past the table's {} entries", index, abi::kMaxGids);
    return gids()->entries[index];
}

void Context::ring(unsigned worker, uint32_t qpn) {
    if (!doorbells_[worker].ring_needs_wake(qpn) || workers_never_yield_) return;
    const shim::SavedErrno saved_errno;
    status_of([&] {
        if (const Connection& connection = *connection_; !connection.wake(worker))
            rejoin(connection).wake(worker);
    });
}

// Its region has been deregistered or changed since the message came.
void Context::scatter_with_care(const abi::Cqe& entry) {
    const shim::SavedErrno saved_errno;
    const Registrations* registered = registrations_if_any();
    abi::MemoryStatus* status = registered ? &registered->status() : nullptr;
    bool is_absent = !status || status->region(entry.target.region) == abi::RegionState::absent;
    abi::Scatter request{entry.target, entry.byte_len};
    std::memcpy(request.payload, entry.payload, sizeof request.payload);
    if (!is_absent) status_of([&] { is_absent = call(request).is_elsewhere; });
    if (is_absent && fault_in(entry.target.address, entry.byte_len, true))
        store_few_once(reinterpret_cast<void*>(entry.target.address), entry.payload,
                       entry.byte_len);
}

// A full queue is how many programs pace themselves, so it is no misuse, and rarely worth a word.
int Context::report(int error, fmt::string_view format, fmt::format_args args) {
    status_of([&] {
        abi::Report request{.misuse = error == EINVAL || error == EFAULT || error == EBUSY};
        if (const std::scoped_lock lock(reports_lock_);
            !request.misuse && !reports_.admit(Clock::now()))
            return;
        fmt::vformat(format, args).copy(request.text, sizeof request.text);
        call(request);
    });
    return errno = error;
}

}  // namespace uroce::verbs
