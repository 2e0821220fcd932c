#include "launch.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdio>
#include <sstream>
#include <vector>

#include "abi/exit_status.hpp"
#include "abi/socket.hpp"
#include "base/error.hpp"
#include "base/join.hpp"
#include "base/pipe.hpp"
#include "config/buffers.hpp"
#include "config/values.hpp"
#include "environment.hpp"
#include "exec.hpp"
#include "inheritance.hpp"
#include "installation.hpp"
#include "sched/cpus.hpp"

namespace uroce::cli {
namespace {

namespace fs = std::filesystem;

constexpr int kSignalled = 128;
constexpr off_t kLogSize = 1 << 16;

// The daemon's descriptors, after the standard streams.
constexpr int kReadyFd = 3;
constexpr int kConfigFd = 4;
constexpr int kPcapFd = 5;
constexpr int kListenerFd = 6;
constexpr int kFirstUnusedFd = 7;

std::string path_of(int descriptor) { return fmt::format("/proc/self/fd/{}", descriptor); }

struct Plan {
    std::string program;
    config::Config settings;
    std::vector<std::string> arguments;
    Fd config;
    Fd pcap;
    Fd listener;
    Fd log;
    bool is_shared = false;
};

// Moves a new descriptor to where setting up the daemon's own cannot overwrite it.
Fd out_of_the_way(int fd, std::string_view action = "open a descriptor") {
    const Fd original(check(fd, action));
    return Fd(check(::fcntl(fd, F_DUPFD_CLOEXEC, kFirstUnusedFd), "move a descriptor"));
}

Fd memory_file(const char* name, std::string_view content = {}) {
    Fd file = out_of_the_way(::memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
    check(::write(file.get(), content.data(), content.size()), "write to memory");
    return file;
}

// Nobody reads it once the daemon runs, so writing must neither block nor use up memory.
Fd new_log() {
    Fd log = memory_file("uroce-log");
    rlimit limit{};
    ::getrlimit(RLIMIT_FSIZE, &limit);
    const auto size = static_cast<off_t>(std::min<rlim_t>(kLogSize, limit.rlim_cur));
    check(::ftruncate(log.get(), size), "size the daemon's log");
    check(::fcntl(log.get(), F_ADD_SEALS, F_SEAL_GROW), "bound the daemon's log");
    return log;
}

std::string read_log(const Fd& log) {
    std::string text(kLogSize, '\0');
    check(::pread(log.get(), text.data(), text.size(), 0), "read the daemon's log");
    text.resize(text.find_last_not_of(std::string_view("\n\0", 2)) + 1);
    return text;
}

// As "0,1,4".
std::string allowed_cpus() {
    cpu_set_t cpus;
    check(::sched_getaffinity(0, sizeof cpus, &cpus), "find the usable CPUs");
    std::vector<std::string> numbers;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu)
        if (CPU_ISSET(cpu, &cpus)) numbers.push_back(std::to_string(cpu));
    return join(numbers, ",");
}

// Every lcore may run on every CPU, so that the kernel can move a worker out of a program's way.
std::vector<std::string> eal_arguments(const config::Config& config) {
    const unsigned workers = sched::workers_for(sched::usable_cpus());
    std::vector<std::string> arguments;
    for (const config::Device& device : config.devices)
        if (config::is_pci_port(device.port)) arguments.push_back("--allow=" + device.port);
    if (arguments.empty())
        arguments = {"--no-huge", "--no-pci", "--no-shconf"};
    else
        arguments.emplace_back("--in-memory");
    arguments.insert(arguments.end(),
                     {"--lcores", fmt::format("(0-{})@({})", workers - 1, allowed_cpus()), "-m",
                      std::to_string(config::mebibytes_needed(config, workers)), "--no-telemetry",
                      "--log-level=warning"});
    return arguments;
}

Plan make_plan(const std::string& socket, const DaemonOptions& options, int linger, Fd listener) {
    // The file may be a pipe, so it is read once and the daemon gets a copy.
    const std::string text = options.config.empty() ? "" : config::read_file(options.config);
    const config::Config settings = config::parse(text, options.config);
    std::vector<std::string> command{"--socket",   socket,
                                     "--linger",   std::to_string(linger),
                                     "--ready-fd", std::to_string(kReadyFd)};
    if (listener) command.push_back(fmt::format("--listen-fd={}", kListenerFd));
    if (!options.config.empty()) command.push_back("--config=" + path_of(kConfigFd));
    if (!options.interface.empty())
        command.push_back("--interface=" + config::parse_interface_name(options.interface));
    for (const std::string& rule : options.faults)
        command.push_back("--fault=" + fault::parse_rule(rule).text);
    if (options.seed) command.push_back(fmt::format("--seed={}", *options.seed));
    // Opened here, where a path such as /dev/stdout means what the user meant.
    const std::string pcap = options.pcap.empty() ? "/dev/null" : options.pcap;
    if (!options.pcap.empty()) command.push_back("--pcap=" + path_of(kPcapFd));
    return {daemon_program(),
            settings,
            command,
            memory_file("uroce-config", text),
            out_of_the_way(::open(pcap.c_str(), O_WRONLY | O_CREAT, 0666),
                           "write the capture to " + pcap),
            out_of_the_way(listener ? listener.release() : ::open("/dev/null", O_RDONLY)),
            new_log(),
            !options.want_own_daemon()};
}

// EAL makes a runtime folder even when it has nothing to put there, and never removes it.
class RuntimeFolder {
public:
    RuntimeFolder() : path_(fs::absolute(fs::temp_directory_path() / "uroce-eal-XXXXXX")) {
        check(::mkdtemp(path_.data()) ? 0 : -1, "make " + path_);
        set_variable("RUNTIME_DIRECTORY", path_);
    }
    RuntimeFolder(const RuntimeFolder&) = delete;
    ~RuntimeFolder() {
        std::error_code ignored;
        fs::remove_all(path_, ignored);
    }

private:
    std::string path_;
};

// Runs `body` in a child, whose exit status is its result.
template <class Body>
pid_t in_child(const Fd& log, Body body) {
    const pid_t child = check(::fork(), "start a process");
    if (child != 0) return child;
    try {
        ::_exit(body());
    } catch (const std::exception& error) {
        ::dprintf(log.get(), "%s\n", error.what());
    }
    ::_exit(EXIT_FAILURE);
}

int exit_status_of(pid_t child) {
    int status = 0;
    check(TEMP_FAILURE_RETRY(::waitpid(child, &status, 0)), "wait for the daemon");
    return WIFSIGNALED(status) ? kSignalled + WTERMSIG(status) : WEXITSTATUS(status);
}

int become_daemon(const Plan& plan, const Fd& ready) {
    const Fd nothing = out_of_the_way(::open("/dev/null", O_RDONLY));
    int place = STDIN_FILENO;
    for (const Fd* fd :
         {&nothing, &plan.log, &plan.log, &ready, &plan.config, &plan.pcap, &plan.listener})
        check(::dup2(fd->get(), place++), "pass a descriptor to the daemon");
    ::closefrom(kFirstUnusedFd);

    sigset_t none;
    ::sigemptyset(&none);
    ::sigprocmask(SIG_SETMASK, &none, nullptr);
    for (int signal = 1; signal < NSIG; ++signal) std::signal(signal, SIG_DFL);
    if (plan.is_shared) shed_inheritance();

    // Only now, since shedding the inheritance may have widened the affinity.
    std::vector<std::string> command = eal_arguments(plan.settings);
    command.insert(command.begin(), plan.program);
    command.emplace_back("--");
    command.insert(command.end(), plan.arguments.begin(), plan.arguments.end());
    exec(command);
    ::dprintf(STDERR_FILENO, "run %s: %m\n", command[0].c_str());
    return EXIT_FAILURE;
}

// The daemon's parent, which ends as soon as the outcome is known and so leaves it an orphan.
int supervise_start(const Plan& plan) {
    ::setsid();
    for (const char* name : {"LD_PRELOAD", abi::kSocketVariable, abi::kDeviceVariable})
        set_variable(name, "");
    const RuntimeFolder runtime_folder;
    // The default daemon outlives the command, and must not keep its file system busy.
    if (plan.is_shared) check(::chdir("/"), "change to /");

    Pipe ready = Pipe::for_bytes();
    const Fd reader = out_of_the_way(ready.reader.release());
    Fd writer = out_of_the_way(ready.writer.release());
    const pid_t daemon = in_child(plan.log, [&] { return become_daemon(plan, writer); });
    writer = Fd();
    char byte = 0;
    if (::read(reader.get(), &byte, 1) == 1) return EXIT_SUCCESS;
    return std::max(exit_status_of(daemon), EXIT_FAILURE);
}

}  // namespace

void launch_daemon(const std::string& socket, const DaemonOptions& options, int linger,
                   Fd listener) {
    const Plan plan = make_plan(socket, options, linger, std::move(listener));
    // An ignored SIGCHLD would discard the status. The program gets it back as it was.
    const auto inherited = std::signal(SIGCHLD, SIG_DFL);
    const int status = exit_status_of(in_child(plan.log, [&] { return supervise_start(plan); }));
    std::signal(SIGCHLD, inherited);
    if (status == EXIT_SUCCESS || status == abi::kSocketTaken) return;

    std::string log = read_log(plan.log);
    for (const auto& [fd, name] : {std::pair(kConfigFd, options.config), {kPcapFd, options.pcap}})
        if (const size_t at = log.find(path_of(fd)); at != log.npos)
            log.replace(at, path_of(fd).size(), printable(name));
    if (status > kSignalled) log += fmt::format("\n{}", ::strsignal(status - kSignalled));
    std::istringstream lines(log);
    std::string line;
    while (std::getline(lines, line) && !lines.eof()) complain("uroce", line);
    fail(EIO, "the daemon did not start: {}", line);
}

}  // namespace uroce::cli
