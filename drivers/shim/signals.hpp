// Treating signals as a system call would.
#pragma once

#include <pthread.h>
#include <semaphore.h>

#include <csignal>
#include <mutex>

#include "abi/socket.hpp"

namespace uroce::shim {

// Handlers run after this ends, as they do after a system call. So one may call the shims itself,
// jump away or never return, and no other thread waits for a lock that was held meanwhile.
class DeferredSignals : public abi::Waiter {
public:
    DeferredSignals() {
        sigset_t deferred;
        ::sigfillset(&deferred);
        for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS})
            ::sigdelset(&deferred, fault);
        ::pthread_sigmask(SIG_BLOCK, &deferred, &previous_);
    }
    DeferredSignals(const DeferredSignals&) = delete;
    ~DeferredSignals() { ::pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

    // A daemon that is stopped makes a command last for ever, so a signal that would simply end
    // the program must get through.
    void before_blocking() final {
        sigset_t fatal;
        ::sigemptyset(&fatal);
        for (const int request : {SIGINT, SIGTERM})
            if (!::sigismember(&previous_, request) && ends_program(request))
                ::sigaddset(&fatal, request);
        ::pthread_sigmask(SIG_UNBLOCK, &fatal, nullptr);
    }

    // For a mutex that is held during commands.
    template <class Mutex>
    std::unique_lock<Mutex> lock(Mutex& mutex) {
        if (mutex.try_lock()) return {mutex, std::adopt_lock};
        before_blocking();
        return std::unique_lock(mutex);
    }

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
