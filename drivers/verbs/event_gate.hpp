// Stands between the threads that read a context's events and those that destroy its objects.
#pragma once

#include <pthread.h>

#include <cstdint>
#include <ctime>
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
    // Whether there are this many. It waits for one more, but no longer than a second.
    bool await(uint32_t events) const {
        timespec deadline{};
        ::clock_gettime(CLOCK_MONOTONIC, &deadline);
        ++deadline.tv_sec;
        ::pthread_mutex_lock(&mutex);
        if (count < events)
            ::pthread_cond_clockwait(&condition, &mutex, CLOCK_MONOTONIC, &deadline);
        const bool has_all = count >= events;
        ::pthread_mutex_unlock(&mutex);
        return has_all;
    }

    pthread_mutex_t& mutex;
    pthread_cond_t& condition;
    uint32_t& count;
};

}  // namespace uroce::verbs
