// Stands between the threads that read a context's events and those that destroy its objects.
#pragma once

#include <pthread.h>

#include <cstdint>
#include <mutex>

namespace uroce::verbs {

// A reader shares it, because anything else may have been destroyed by the time that its read
// returns. The lock is held to hand out an event, and to destroy a channel or close the context.
struct EventGate {
    std::mutex lock;
    bool context_is_closed = false;
};

// One kind of event of one object, as its verbs structure counts the acknowledgements.
struct Acknowledgements {
    void add(uint32_t events) const {
        ::pthread_mutex_lock(&mutex);
        count += events;
        ::pthread_cond_broadcast(&condition);
        ::pthread_mutex_unlock(&mutex);
    }
    void await(uint32_t events) const {
        ::pthread_mutex_lock(&mutex);
        while (count < events) ::pthread_cond_wait(&condition, &mutex);
        ::pthread_mutex_unlock(&mutex);
    }

    pthread_mutex_t& mutex;
    pthread_cond_t& condition;
    uint32_t& count;
};

}  // namespace uroce::verbs
