#include "verbs/context.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>

#include "shim/uncancellable.hpp"
#include "verbs/cq.hpp"
#include "verbs/registry.hpp"

namespace uroce::verbs {
namespace {

std::mutex contexts_lock;
std::set<Context*>& all_contexts() {
    static auto* contexts = new std::set<Context*>;  // outlives the program's destructors
    return *contexts;
}

const char kProbe = 0;
uint64_t probe_address() { return reinterpret_cast<uint64_t>(&kProbe); }

// For a daemon that process_vm_readv does not work for.
class MemoryFile {
public:
    std::span<const int> descriptors() const { return {&number_, file_ ? 1U : 0U}; }

private:
    Fd file_{::open("/proc/self/mem", O_RDWR | O_CLOEXEC)};
    int number_ = file_.get();
};

using shim::Uncancellable;

}  // namespace

Context::Context(Device& device) : verbs_context{} {
    sz = sizeof(verbs_context);
    context.device = &device;
    context.abi_compat = __VERBS_ABI_IS_EXTENDED;
    context.num_comp_vectors = abi::kMaxWorkers;
    for (const auto add : {add_cq_ops, add_domain_ops, add_memory_ops, add_post_ops, add_qp_ops,
                           add_query_ops, add_srq_ops})
        add(*this);

    connection_ = connect();
    abi::OpenDevice request{.probe_address = probe_address(), .run = abi::run_from_environment()};
    std::memcpy(request.device, device.name, sizeof request.device);
    const auto reply = call(request, MemoryFile().descriptors(), &wake_events_);
    if (wake_events_.size() != reply.workers + 1) fail(EPROTO, "descriptors are missing");
    async_events_ = std::move(wake_events_.front());
    wake_events_.erase(wake_events_.begin());
    token_ = reply.token;
    doorbells_ = reinterpret_cast<abi::Doorbell*>(map(reply.doorbells));
    context.cmd_fd = connection_.get();
    context.async_fd = async_events_.get();

    [[maybe_unused]] static const int once =
        ::pthread_atfork(prepare_fork, resume_parent, resume_child);
    const std::scoped_lock lock(contexts_lock);
    all_contexts().insert(this);
}

Context::~Context() {
    Registry::get().remove_all(*this);
    status_of([&] { call(abi::CloseContext{}); });
    const std::scoped_lock lock(contexts_lock);
    all_contexts().erase(this);
}

Fd Context::connect() {
    Fd connection = abi::connect_to(ours<Device>(context.device).socket);
    // Under Yama, only a process named here may use process_vm_readv on us.
    const int saved_errno = errno;
    if (const pid_t daemon = abi::peer_of(connection.get()).pid) ::prctl(PR_SET_PTRACER, daemon);
    errno = saved_errno;
    return connection;
}

void Context::prepare_fork() {
    Registry::get().lock();
    contexts_lock.lock();
    for (Context* context : all_contexts())
        for (std::mutex* lock : context->locks()) lock->lock();
}

void Context::resume_parent() {
    for (Context* context : all_contexts())
        for (std::mutex* lock : context->locks()) lock->unlock();
    contexts_lock.unlock();
    Registry::get().unlock();
}

void Context::resume_child() {
    resume_parent();
    Registry::get().disown_all();
    for (Context* context : all_contexts()) {
        if (status_of([&] { context->rejoin(); }) != 0) context->mark_dead();
    }
}

// The inherited connection keeps the context alive until ours does, even if the parent exits.
void Context::rejoin() {
    const Uncancellable uncancellable;
    const Fd inherited = std::move(connection_);
    connection_ = connect();
    context.cmd_fd = connection_.get();
    call(abi::JoinContext{token_, probe_address()}, MemoryFile().descriptors());
}

std::vector<Fd> Context::exchange(abi::Op op, std::span<const std::byte> request,
                                  std::span<const int> sent, std::span<std::byte> reply) {
    const Uncancellable uncancellable;
    const std::scoped_lock lock(command_lock_);
    try {
        if (!is_dead())
            return abi::exchange(connection_.get(), static_cast<uint32_t>(op), request, sent,
                                 reply);
    } catch (const Error& error) {
        if (error.code() != ECONNRESET && error.code() != EPIPE) throw;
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

uint8_t* Context::map(abi::Location location) {
    const std::scoped_lock lock(chunks_lock_);
    Mapping& chunk = chunks_.at(location.chunk);
    if (!chunk.data()) {
        std::vector<Fd> files;
        const auto reply = call(abi::MapChunk{location.chunk}, {}, &files);
        chunk = Mapping(files.at(0).get(), reply.size);
    }
    return chunk.data() + location.offset;
}

abi::QueryGids::Entry Context::gid(uint32_t port, uint32_t index) {
    if (port != 1) reject(EINVAL, "query GID: port_num is {}; the only port is 1", port);
    if (index >= abi::kMaxGids)
        reject(EINVAL, "query GID: index {} is past the table's {} entries", index, abi::kMaxGids);
    return call(abi::QueryGids{}).entries[index];
}

void Context::ring(unsigned worker, uint32_t qpn) {
    if (doorbells_[worker].ring_needs_wake(qpn)) {
        const Uncancellable uncancellable;
        ::eventfd_write(wake_events_[worker].get(), 1);
    }
}

// A full queue is how many programs pace themselves, so it is no misuse, and rarely worth a word.
int Context::report(int error, fmt::string_view format, fmt::format_args args) {
    status_of([&] {
        abi::Report request{.misuse = error == EINVAL || error == EFAULT || error == EBUSY};
        if (const std::scoped_lock lock(chunks_lock_);
            !request.misuse && !reports_.admit(Clock::now()))
            return;
        fmt::vformat(format, args).copy(request.text, sizeof request.text);
        call(request);
    });
    return errno = error;
}

bool Context::wait_after_empty_poll(const void* cq) {
    Waiting& waiting = Waiting::of_this_thread();
    if (!waiting.has_come_round(cq)) return false;
    look_for_daemon();
    waiting.for_completion(workers());
    return true;
}

void Context::look_for_daemon() {
    timespec now{};
    ::clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    const long period = now.tv_sec * 16 + (now.tv_nsec >> 26);
    if (last_look_.load(std::memory_order_relaxed) == period) return;
    last_look_.store(period, std::memory_order_relaxed);

    const Uncancellable uncancellable;
    pollfd status{async_events_.get(), POLLRDHUP};
    if (::poll(&status, 1, 0) == 1) mark_dead();
}

Read read_event(int descriptor, abi::Event& event) {
    const ssize_t size = ::read(descriptor, &event, sizeof event);
    if (size == sizeof event) return Read::event;
    return size == 0 || errno == ECONNRESET ? Read::daemon_gone : Read::none;
}

void await_acknowledgements(pthread_mutex_t& mutex, pthread_cond_t& condition,
                            const uint32_t& acknowledged, uint32_t wanted) {
    const Uncancellable uncancellable;
    ::pthread_mutex_lock(&mutex);
    while (acknowledged < wanted) ::pthread_cond_wait(&condition, &mutex);
    ::pthread_mutex_unlock(&mutex);
}

void acknowledge(pthread_mutex_t& mutex, pthread_cond_t& condition, uint32_t& acknowledged,
                 uint32_t count) {
    ::pthread_mutex_lock(&mutex);
    acknowledged += count;
    ::pthread_cond_broadcast(&condition);
    ::pthread_mutex_unlock(&mutex);
}

}  // namespace uroce::verbs
