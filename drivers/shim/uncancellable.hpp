#pragma once

#include <pthread.h>

namespace uroce::shim {

// A thread cancelled between a command and its reply would leave that reply to the next.
class Uncancellable {
public:
    Uncancellable() { ::pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &previous_); }
    Uncancellable(const Uncancellable&) = delete;
    ~Uncancellable() { ::pthread_setcancelstate(previous_, nullptr); }

private:
    int previous_ = 0;
};

}  // namespace uroce::shim
