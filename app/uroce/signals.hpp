#pragma once

#include <sys/signalfd.h>

#include <csignal>
#include <initializer_list>

#include "base/error.hpp"
#include "base/fd.hpp"

namespace uroce::cli {

// Turns signals into input on a descriptor.
class CaughtSignals {
public:
    CaughtSignals(std::initializer_list<int> numbers) {
        sigset_t signals;
        ::sigemptyset(&signals);
        for (const int number : numbers) ::sigaddset(&signals, number);
        *this = CaughtSignals(signals);
    }
    static CaughtSignals all_but(std::initializer_list<int> numbers) {
        sigset_t signals;
        ::sigfillset(&signals);
        for (const int number : numbers) ::sigdelset(&signals, number);
        return CaughtSignals(signals);
    }

    int descriptor() const { return descriptor_.get(); }
    signalfd_siginfo take() const {
        signalfd_siginfo signal{};
        check(::read(descriptor(), &signal, sizeof signal), "read a signal");
        return signal;
    }
    void restore() const { ::sigprocmask(SIG_SETMASK, &previous_, nullptr); }

private:
    explicit CaughtSignals(const sigset_t& signals)
        : descriptor_(check(::signalfd(-1, &signals, SFD_CLOEXEC), "catch signals")) {
        ::sigprocmask(SIG_BLOCK, &signals, &previous_);
    }

    sigset_t previous_{};
    Fd descriptor_;
};

}  // namespace uroce::cli
