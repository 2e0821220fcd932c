#include "verbs/connection.hpp"

#include <linux/userfaultfd.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "base/error.hpp"
#include "verbs/memcheck.hpp"
#include "verbs/process.hpp"

namespace uroce::verbs {
namespace {

// The file of a process that is not dumpable, as after dropping privileges, belongs to root.
Fd open_memory() {
    // /proc/self is the main thread, which may have ended.
    const auto open = [] { return Fd(::open("/proc/thread-self/mem", O_RDWR | O_CLOEXEC)); };
    if (Fd file = open(); file || errno != EACCES || ::prctl(PR_GET_DUMPABLE) == 1) return file;
    ::prctl(PR_SET_DUMPABLE, 1);
    Fd file = open();
    ::prctl(PR_SET_DUMPABLE, 0);
    return file;
}

// Valgrind would warn of a call that it doesn't know.
Fd open_userfaults() {
    if (under_valgrind) return {};
    return Fd(static_cast<int>(::syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY)));
}

}  // namespace

// The program keeps no copy of a userfaultfd. It ends with the daemon, and then stops no munmap.
std::vector<Fd> Connection::introduce_process(abi::Process& process) {
    static const char probe = 0;
    process = {process_token(), reinterpret_cast<uint64_t>(&probe), true};
    std::vector<Fd> files;
    for (const auto open : {open_memory, open_userfaults, open_userfaults}) {
        Fd file = open();
        if (!file) break;
        files.push_back(std::move(file));
    }
    return files;
}

void Connection::keep_wake_events(std::vector<Fd>& files) {
    if (files.size() <= abi::kFirstWakeEvent) fail(EPROTO, "descriptors are missing");
    wake_events_.reserve(files.size());
    for (Fd& file : std::span(files).subspan(abi::kFirstWakeEvent)) {
        const int mark = ::fcntl(file.get(), F_GETSIG);
        wake_events_.push_back({shim::move_aside(std::move(file)).release(), mark});
    }
}

void Connection::exchange(abi::Exchange& exchange, abi::Op op, std::span<const std::byte> request,
                          std::span<const int> descriptors) {
    {
        shim::DeferredSignals deferred;
        const InsideShim inside;
        const auto lock = deferred.lock(lock_);
        exchange.ask({socket_.fd(), shim::page_in(reply_page_), &deferred}, std::to_underlying(op),
                     request, descriptors);
    }
    exchange.await_if_deferred();
}

bool Connection::owns(WakeEvent event) const {
    return ::fcntl(event.number, F_GETSIG) == event.mark && socket_.is_still_open();
}

bool Connection::wake(unsigned worker) const {
    return owns(wake_events_[worker]) && ::eventfd_write(wake_events_[worker].number, 1) == 0;
}

void Connection::close() {
    for (const WakeEvent event : wake_events_)
        if (owns(event)) ::close(event.number);
    socket_.close();
    maps_.close();
}

}  // namespace uroce::verbs
