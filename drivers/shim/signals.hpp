// Treating signals as a system call would.
#pragma once

#include <pthread.h>
#include <semaphore.h>

#include <csignal>
#include <cstdint>

namespace uroce::shim {

// Handlers run after this ends, as they do after a system call. So one may call the shims itself,
// jump away or never return, and no other thread waits for a lock that was held meanwhile.
class DeferredSignals {
public:
    // A daemon that is stopped makes a command last for ever.
    enum class During : uint8_t { brief_work, command };

    explicit DeferredSignals(During during) {
        sigset_t deferred;
        ::sigfillset(&deferred);
        for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS})
            ::sigdelset(&deferred, fault);
        for (const int request : {SIGINT, SIGTERM})
            if (during == During::command && ends_program(request)) ::sigdelset(&deferred, request);
        ::pthread_sigmask(SIG_BLOCK, &deferred, &previous_);
    }
    DeferredSignals(const DeferredSignals&) = delete;
    ~DeferredSignals() { ::pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

private:
    static bool ends_program(int request) {
        struct sigaction action{};
        ::sigaction(request, nullptr, &action);
        return action.sa_handler == SIG_DFL;
    }

    sigset_t previous_;
};

// What a read does on Linux once another thread has destroyed the source of its events: it waits
// until it is cancelled or interrupted. Unlike pause, this obeys SA_RESTART. Leaves EINTR in errno.
inline void wait_for_interruption() {
    sem_t never;
    ::sem_init(&never, 0, 0);
    ::sem_wait(&never);
}

}  // namespace uroce::shim
