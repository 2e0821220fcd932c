#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/select.h>
#include <sys/wait.h>

#include <algorithm>
#include <thread>

#include "abi/commands.hpp"
#include "abi/socket.hpp"
#include "base/error.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "base/time.hpp"
#include "commands.hpp"
#include "environment.hpp"
#include "exec.hpp"
#include "inheritance.hpp"
#include "installation.hpp"
#include "launch.hpp"
#include "program.hpp"
#include "supervise.hpp"

namespace uroce::cli {
namespace {

using namespace std::chrono_literals;

constexpr int kDefaultLinger = 3;
constexpr int kCannotExecute = 126;
constexpr int kNotFound = 127;

struct Daemon {
    std::string socket;
    Fd connection;
    abi::Hold::Reply terms;
};

Daemon hold(const std::string& socket, Fd connection, abi::Hold request) {
    const abi::Hold::Reply terms = abi::call(connection.get(), request);
    return {socket, std::move(connection), terms};
}

// The default daemon may be stuck with the priority or limits of the command that started it. If
// so it is replaced, unless it is in use: then reaching its programs matters more.
Fd connect_or_replace(const std::string& socket) {
    Fd connection = abi::connect_to(socket);
    if (!could_start_freer_daemon(abi::peer_of(connection.get()).pid)) return connection;
    std::vector<Fd> listener;
    try {
        abi::call(connection.get(), abi::Retire{}, {}, &listener);
    } catch (const Error& error) {
        if (error.code() == EBUSY) return connection;
        throw;
    }
    launch_daemon(socket, {}, kDefaultLinger, std::move(listener.at(0)));
    return abi::connect_to(socket);
}

// Another command may be starting the same daemon, or the last one may be on its way out.
Daemon hold_on_demand(const std::string& socket, const DaemonOptions& options, abi::Hold request) {
    const bool is_own = options.want_own_daemon();
    const Time deadline = Clock::now() + 30s;
    for (Duration pause = 0ms;; pause = 20ms) {
        try {
            // Only on the first try. A daemon that this command has started needs no replacing.
            const bool may_replace = !is_own && pause == 0ms;
            return hold(socket, may_replace ? connect_or_replace(socket) : abi::connect_to(socket),
                        request);
        } catch (const Error& error) {
            const int code = error.code();
            if (code != ECONNREFUSED && code != ECONNRESET && code != EPIPE) throw;
            if (pause != 0ms && Clock::now() > deadline) throw;
        }
        std::this_thread::sleep_for(pause);
        launch_daemon(socket, options, is_own ? 0 : kDefaultLinger);
    }
}

// Clears the options that do not apply.
Daemon hold_daemon(const Target& target, DaemonOptions& options, abi::Hold request) {
    const std::string socket = target.socket_path();
    if (socket == abi::default_socket_path()) {
        if (options.want_own_daemon())
            return hold_on_demand(fmt::format("@uroce/private/{:016x}", random_number()), options,
                                  request);
        if (options.seed)
            complain("uroce",
                     "warning: --seed has no effect without --fault or --config; to seed a running "
                     "daemon's rules, use `uroce fault add --seed`");
        return hold_on_demand(socket, {}, request);
    }
    if (options.want_own_daemon() || options.seed)
        complain(
            "uroce",
            fmt::format(
                "--config, --interface, --pcap, --fault and --seed do not apply to the daemon at "
                "{}; use `uroce capture` and `uroce fault`, or for a new daemon leave out "
                "--socket and unset {}",
                socket, abi::kSocketVariable));
    options = {};
    // The program may change its folder.
    return hold(socket[0] == '@' ? socket : std::filesystem::absolute(socket).string(),
                target.connect(), request);
}

// By this the daemon knows the descendants that close their descriptors: see
// server/descendants.hpp.
void mark_descendants(uint64_t mark) {
    rlimit limit{};
    ::getrlimit(RLIMIT_LOCKS, &limit);
    limit.rlim_cur = mark;
    if (mark) ::setrlimit(RLIMIT_LOCKS, &limit);
}

// The program inherits this connection, which keeps the daemon alive. It gets a high number, out of
// the way of those that the program will use.
void bequeath(const Fd& connection) {
    rlimit limit{};
    check(::getrlimit(RLIMIT_NOFILE, &limit), "read the descriptor limit");
    const int high = static_cast<int>(std::min<rlim_t>(limit.rlim_cur, FD_SETSIZE) * 7 / 8);
    check(::fcntl(connection.get(), F_DUPFD, high), "pass the connection to the program");
}

// A container's first process adopts the daemon that it starts. A program that took its place would
// wait for ever if it waited for all its children.
bool is_our_child(pid_t process) {
    siginfo_t ignored;
    return ::waitid(P_PID, process, &ignored, WEXITED | WNOHANG | WNOWAIT) == 0;
}

void warn_if_blind(const std::filesystem::path& program) {
    if (const auto obstacle = find_obstacle(program))
        complain("uroce", fmt::format("warning: {}; {}", obstacle->what, obstacle->fix));
}

}  // namespace

int run(const Target& target, RunOptions options, const std::vector<std::string>& command) {
    const std::filesystem::path libraries = library_folder();
    remove_shims();
    const bool asks_again = options.explain || options.strict || !target.device_name().empty();
    const Daemon daemon = hold_daemon(target, options.daemon, {.forbids_retiring = asks_again});
    const std::string device = Target{daemon.socket, target.device}.device_name();
    if (!device.empty()) check_device(daemon.connection, device);

    const auto program = find_program(command[0]);
    if (program) warn_if_blind(*program);
    add_shims(libraries, program ? find_stock_library(*program) : "");
    set_variable(abi::kSocketVariable, daemon.socket);
    set_variable(abi::kDeviceVariable, device);
    if (const std::string_view guest = text_of(daemon.terms.guest_socket); !guest.empty())
        set_variable(abi::kGuestVariable, fmt::format("{}={}", daemon.socket, guest));
    bequeath(daemon.connection);
    mark_descendants(daemon.terms.mark);
    const pid_t daemon_pid = abi::peer_of(daemon.connection.get()).pid;
    const auto become_program = [&] {
        // Under Yama, this lets the daemon copy by PID. It outlasts the exec.
        if (daemon_pid) ::prctl(PR_SET_PTRACER, daemon_pid);
        exec(command);
        const int code = errno;
        complain("uroce", fmt::format("run {}: {}", quote(command[0]), std::strerror(code)));
        return code == ENOENT ? kNotFound : kCannotExecute;
    };
    const bool is_followed = options.explain || options.strict;
    if (!is_followed && options.daemon.pcap.empty() && !is_our_child(daemon_pid))
        return become_program();

    // Unless it is followed, the program belongs to the run that this command is in, if any.
    const uint64_t id = is_followed ? random_number() : 0;
    if (is_followed) {
        set_variable(abi::kRunVariable, std::to_string(id));
        set_variable(abi::kStrictVariable, options.strict ? "1" : "");
    }
    return supervise(daemon.connection, id, options, become_program);
}

}  // namespace uroce::cli
