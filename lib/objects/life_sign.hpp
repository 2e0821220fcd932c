#pragma once

#include "abi/hints.hpp"
#include "base/mapping.hpp"

namespace uroce::objects {

// The daemon's side of abi::DaemonPage. The thread that makes it must also end it.
class LifeSign {
public:
    LifeSign() {
        // The C library follows pointers in a robust mutex, so no program may write to it.
        check(::fcntl(file_.get(), F_ADD_SEALS, F_SEAL_FUTURE_WRITE | F_SEAL_SEAL),
              "seal shared memory");
        pthread_mutexattr_t attributes;
        ::pthread_mutexattr_init(&attributes);
        ::pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
        ::pthread_mutex_init(mutex(), &attributes);
        ::pthread_mutex_lock(mutex());
    }
    LifeSign(const LifeSign&) = delete;
    ~LifeSign() { ::pthread_mutex_unlock(mutex()); }

    int descriptor() const { return file_.get(); }
    abi::DaemonPage& page() const { return mapping_.as<abi::DaemonPage>(); }

private:
    pthread_mutex_t* mutex() const { return &page().life_sign.held; }

    const Fd file_ = make_shared_memory("uroce-alive", sizeof(abi::DaemonPage), 0);
    const Mapping mapping_{file_.get(), sizeof(abi::DaemonPage)};
};

}  // namespace uroce::objects
