#include <fcntl.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/select.h>

#include <algorithm>
#include <thread>

#include "abi/commands.hpp"
#include "abi/socket.hpp"
#include "base/error.hpp"
#include "base/text.hpp"
#include "base/time.hpp"
#include "commands.hpp"
#include "environment.hpp"
#include "exec.hpp"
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
};

uint64_t random_number() {
    uint64_t number = 0;
    check(::getrandom(&number, sizeof number, 0), "choose a random number");
    return number;
}

Daemon hold(const std::string& socket, Fd connection) {
    abi::call(connection.get(), abi::Hold{});
    return {socket, std::move(connection)};
}

// Another command may be starting the same daemon, or the last one may be on its way out.
Daemon hold_on_demand(const std::string& socket, const DaemonOptions& options, int linger) {
    const Time deadline = Clock::now() + 30s;
    for (Duration pause = 0ms;; pause = 20ms) {
        try {
            return hold(socket, abi::connect_to(socket));
        } catch (const Error& error) {
            const int code = error.code();
            if (code != ECONNREFUSED && code != ECONNRESET && code != EPIPE) throw;
            if (pause != 0ms && Clock::now() > deadline) throw;
        }
        std::this_thread::sleep_for(pause);
        launch_daemon(socket, options, linger);
    }
}

Daemon hold_daemon(const Target& target, const DaemonOptions& options) {
    const std::string socket = target.socket_path();
    if (socket == abi::default_socket_path())
        return options.want_own_daemon()
                   ? hold_on_demand(fmt::format("@uroce/private/{:016x}", random_number()), options,
                                    0)
                   : hold_on_demand(socket, {}, kDefaultLinger);
    if (options.want_own_daemon())
        fmt::print(stderr,
                   "uroce: --config, --interface, --pcap and --fault do not apply to the daemon at "
                   "{}; use `uroce capture` and `uroce fault`, or for a new daemon leave out "
                   "--socket and unset {}\n",
                   socket, abi::kSocketVariable);
    // The program may change its folder.
    return hold(socket[0] == '@' ? socket : std::filesystem::absolute(socket).string(),
                target.connect());
}

// The program keeps the daemon alive through a descriptor that is clear of those it will use.
void bequeath(const Fd& connection) {
    rlimit limit{};
    check(::getrlimit(RLIMIT_NOFILE, &limit), "read the descriptor limit");
    const int high = static_cast<int>(std::min<rlim_t>(limit.rlim_cur, FD_SETSIZE) * 7 / 8);
    check(::fcntl(connection.get(), F_DUPFD, high), "pass the connection to the program");
}

void warn_if_blind(const std::filesystem::path& program) {
    if (const auto obstacle = find_obstacle(program))
        fmt::print(stderr, "uroce: warning: {}; {}\n", obstacle->what, obstacle->fix);
}

}  // namespace

int run(const Target& target, const RunOptions& options, const std::vector<std::string>& command) {
    const std::filesystem::path libraries = library_folder();
    remove_shims();
    const Daemon daemon = hold_daemon(target, options.daemon);
    const std::string device = Target{daemon.socket, target.device}.device_name();
    if (!device.empty()) check_device(daemon.connection, device);

    const auto program = find_program(command[0]);
    if (program) warn_if_blind(*program);
    add_shims(libraries, program ? find_stock_library(*program) : "");
    set_variable(abi::kSocketVariable, daemon.socket);
    set_variable(abi::kDeviceVariable, device);
    bequeath(daemon.connection);
    const auto become_program = [&] {
        exec(command);
        const int code = errno;
        fmt::print(stderr, "uroce: run {}: {}\n", quote(command[0]), std::strerror(code));
        return code == ENOENT ? kNotFound : kCannotExecute;
    };
    if (!options.explain && !options.strict) return become_program();

    const uint64_t id = random_number();
    set_variable(abi::kRunVariable, std::to_string(id));
    return supervise(daemon.connection, id, options, become_program);
}

}  // namespace uroce::cli
