#include "supervise.hpp"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "abi/commands.hpp"
#include "abi/socket.hpp"
#include "base/text.hpp"
#include "signals.hpp"

namespace uroce::cli {
namespace {

constexpr int kMisuseFound = 3;
constexpr size_t kMostListed = 100;

class Listener {
public:
    Listener(Fd stream, bool prints) : stream_(std::move(stream)), prints_(prints) {}

    int descriptor() const { return stream_.get(); }
    const std::vector<std::string>& misuses() const { return misuses_; }

    // False at the end.
    bool take_one() {
        char message[2048];
        const ssize_t size = stream_ ? ::recv(stream_.get(), message, sizeof message, 0) : 0;
        if (size <= 0) {
            stream_ = Fd();
            return false;
        }
        const std::string text(message + 1, size - 1);
        if (prints_) ::dprintf(STDERR_FILENO, "uroce: %s\n", text.c_str());
        if (abi::Blame(message[0]) == abi::Blame::program && misuses_.size() < kMostListed)
            misuses_.push_back(text);
        return true;
    }

private:
    Fd stream_;
    bool prints_;
    std::vector<std::string> misuses_;
};

int await_program(pid_t program, const CaughtSignals& signals, Listener& listener) {
    int status = 0;
    // Orphans may come to us too.
    for (pid_t ended = 0; (ended = ::waitpid(-1, &status, WNOHANG)) != program;) {
        if (ended > 0) continue;
        pollfd ready[] = {{listener.descriptor(), POLLIN}, {signals.descriptor(), POLLIN}};
        ::poll(ready, std::size(ready), -1);
        if (ready[0].revents) listener.take_one();
        if (!ready[1].revents) continue;
        // What the terminal sends has reached the program already.
        const signalfd_siginfo signal = signals.take();
        if (signal.ssi_signo != SIGCHLD && signal.ssi_code != SI_KERNEL)
            ::kill(program, static_cast<int>(signal.ssi_signo));
    }
    return status;
}

void report(const std::vector<std::string>& listed, uint64_t count) {
    ::dprintf(STDERR_FILENO, "uroce: --strict found %ju problem%s:\n", uintmax_t{count},
              count == 1 ? "" : "s");
    for (const std::string& text : listed) ::dprintf(STDERR_FILENO, "  %s\n", text.c_str());
    if (count > listed.size())
        ::dprintf(STDERR_FILENO, "  and %ju more\n", uintmax_t{count - listed.size()});
}

}  // namespace

int supervise(const Fd& daemon, uint64_t run, const RunOptions& options,
              const std::function<int()>& become_program) {
    std::vector<Fd> stream;
    if (run) abi::call(daemon.get(), abi::Follow{run}, {}, &stream);
    Listener listener(run ? std::move(stream.at(0)) : Fd(), options.explain);
    // The first three must stop this process too, for the shell to notice. The others come of its
    // own writes.
    const auto signals = CaughtSignals::all_but({SIGTSTP, SIGTTIN, SIGTTOU, SIGPIPE, SIGXFSZ});
    const auto inherited = std::signal(SIGCHLD, SIG_DFL);
    const pid_t program = check(::fork(), "start a process");
    if (program == 0) {
        ::prctl(PR_SET_PDEATHSIG, SIGKILL);
        std::signal(SIGCHLD, inherited);
        signals.restore();
        ::_exit(become_program());
    }
    std::signal(SIGPIPE, SIG_IGN);
    const int status = await_program(program, signals, listener);

    uint64_t misuses = 0;
    // A daemon that has ended may have taken frames with it.
    int capture_error = options.daemon.pcap.empty() ? 0 : ECONNRESET;
    try {
        if (run) misuses = abi::call(daemon.get(), abi::EndFollow{}).misuses;
        if (capture_error) capture_error = abi::call(daemon.get(), abi::FlushCapture{}).error;
    } catch (const Error&) {
        ::dprintf(STDERR_FILENO, "uroce: the daemon ended before the program\n");
    }
    while (listener.take_one()) {
    }
    misuses = std::max<uint64_t>(misuses, listener.misuses().size());
    if (options.strict && misuses > 0) report(listener.misuses(), misuses);
    if (capture_error)
        complain("uroce", fmt::format("write the capture to {}: {}", options.daemon.pcap,
                                      std::strerror(capture_error)));

    if (WIFSIGNALED(status)) {
        const rlimit no_core{};
        ::setrlimit(RLIMIT_CORE, &no_core);
        std::signal(WTERMSIG(status), SIG_DFL);
        signals.restore();
        std::raise(WTERMSIG(status));
        return 128 + WTERMSIG(status);
    }
    if (WEXITSTATUS(status) != 0) return WEXITSTATUS(status);
    if (capture_error) return kRunFailed;
    return options.strict && misuses > 0 ? kMisuseFound : EXIT_SUCCESS;
}

}  // namespace uroce::cli
