#include "verbs/process.hpp"

#include <pthread.h>
#include <sys/random.h>

#include "verbs/context.hpp"

namespace uroce::verbs {
namespace {

constinit std::mutex process_lock;
constinit Context* open_contexts = nullptr;
constinit std::atomic<uint64_t> forks = 0;
constinit abi::Token token{};
constinit pid_t token_owner = 0;

void start_child() {
    new (&process_lock) std::mutex;
    token_owner = 0;
    Registrations::forget_all();
    Copying::forget_all();
    for (Context* context = open_contexts; context; context = context->next_open)
        context->forget_parent();
}

// With -z initfirst, ours is the first handler to run in a child.
[[gnu::constructor(101)]] void watch_forks() {
    ::pthread_atfork([] { ++forks; }, nullptr, start_child);
}

}  // namespace

abi::Token process_token() {
    const ProcessLock lock;
    if (std::exchange(token_owner, ::getpid()) != ::getpid()) ::getrandom(&token, sizeof token, 0);
    return token;
}

uint64_t fork_count() { return forks; }

ProcessLock::ProcessLock(During during) {
    if (during == During::command) before_blocking();
    lock(process_lock).release();
}
ProcessLock::~ProcessLock() { process_lock.unlock(); }

Context*& ProcessLock::first_context() const { return open_contexts; }

}  // namespace uroce::verbs
