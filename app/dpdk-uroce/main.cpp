#include <fcntl.h>
#include <grp.h>
#include <rte_alarm.h>
#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_launch.h>
#include <rte_lcore.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/stat.h>

#include <atomic>
#include <csignal>
#include <thread>
#include <tuple>

#include "abi/exit_status.hpp"
#include "abi/socket.hpp"
#include "attachments.hpp"
#include "base/text.hpp"
#include "config/buffers.hpp"
#include "options.hpp"
#include "sched/cpus.hpp"
#include "server/server.hpp"
#include "telemetry.hpp"

namespace uroce::app {
namespace {

// rte_eal_cleanup leaves that thread running, and unmaps the handles that it may be reading.
void end_interrupt_thread() {
    static std::atomic<pthread_t> thread;
    const auto end_self = [](void*) {
        thread = ::pthread_self();
        thread.notify_one();
        ::pthread_cancel(::pthread_self());
    };
    if (rte_eal_alarm_set(1, end_self, nullptr) != 0) return;
    thread.wait({});
    ::pthread_join(thread, nullptr);
}

class Eal {
public:
    explicit Eal(std::vector<char*> arguments) : arguments_(std::move(arguments)) {
        arguments_.push_back(nullptr);
        if (rte_eal_init(static_cast<int>(arguments_.size() - 1), arguments_.data()) < 0)
            fail(EINVAL,
                 "DPDK did not start: {}; without huge pages or root, give it "
                 "--no-huge -m 256 --no-pci --no-shconf",
                 rte_strerror(rte_errno));
    }
    Eal(const Eal&) = delete;
    ~Eal() {
        end_interrupt_thread();
        rte_eal_cleanup();
    }

private:
    std::vector<char*> arguments_;
};

// Removes the socket's file in the end, unless a later daemon has replaced it.
class SocketFile {
public:
    SocketFile(std::string path, std::optional<gid_t> group) : path_(std::move(path)) {
        if (path_[0] == '@') return;
        held_ = Fd(check(::open(path_.c_str(), O_PATH | O_CLOEXEC), "open " + path_));
        if (!group) return;
        check(::chown(path_.c_str(), -1, *group), "give the group " + path_);
        check(::chmod(path_.c_str(), 0660), "give the group " + path_);
    }
    SocketFile(const SocketFile&) = delete;
    ~SocketFile() {
        struct stat status{};
        if (held_ && ::fstat(held_.get(), &status) == 0 && status.st_nlink > 0)
            ::unlink(path_.c_str());
    }

private:
    std::string path_;
    Fd held_;
};

std::optional<gid_t> find_group(const std::string& name) {
    if (name.empty()) return std::nullopt;
    const group* entry = ::getgrnam(name.c_str());
    if (!entry) fail(ENOENT, "there is no group {}; create it, or change `group`", quote(name));
    return entry->gr_gid;
}

// Before any thread starts, so that all of them inherit the mask.
Fd catch_signals() {
    std::signal(SIGPIPE, SIG_IGN);
    std::signal(SIGXFSZ, SIG_IGN);
    sigset_t signals;
    ::sigemptyset(&signals);
    for (const int signal : {SIGINT, SIGTERM, SIGHUP}) ::sigaddset(&signals, signal);
    ::sigprocmask(SIG_BLOCK, &signals, nullptr);
    return Fd(check(::signalfd(-1, &signals, SFD_CLOEXEC), "catch signals"));
}

void allow_all_descriptors() {
    rlimit limit{};
    ::getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &limit);
}

Fd open_listener(const Options& options) {
    if (options.listen_fd < 0) return abi::listen_on(options.socket);
    // Listening again makes this process the one that clients see as their peer.
    check(::listen(options.listen_fd, SOMAXCONN), "take over the socket");
    check(::fcntl(options.listen_fd, F_SETFL, O_NONBLOCK), "take over the socket");
    return Fd(options.listen_fd);
}

Fd open_capture(const std::string& path) {
    if (path.empty()) return {};
    Fd file(check(::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666),
                  "write the capture to " + path));
    ::fcntl(file.get(), F_SETFL, O_NONBLOCK);
    return file;
}

// Shows ThreadSanitizer, which cannot see EAL's ordering, that the workers have finished.
std::atomic<unsigned> workers_finished;

struct Launch {
    std::deque<worker::Worker>& workers;
    unsigned usable_cpus;
};

int run_worker(void* argument) {
    const auto& [workers, usable_cpus] = *static_cast<Launch*>(argument);
    rte_cpuset_t cpus;
    rte_thread_get_affinity(&cpus);
    workers.at(rte_lcore_index(-1))
        .run(sched::has_cores_for_helpers(CPU_COUNT(&cpus), usable_cpus, workers.size()));
    ++workers_finished;
    return 0;
}

// Returns the exit status.
int serve(Options options) {
    const config::Config& config = options.config;
    const std::optional<gid_t> group = find_group(config.group);
    const Fd signals = catch_signals();
    allow_all_descriptors();
    Fd listener = open_listener(options);
    const SocketFile socket_file(options.socket, group);
    Fd capture = open_capture(options.pcap);

    // EAL pins this thread, and the control plane should not have to share that one core.
    cpu_set_t all_cpus;
    check(::sched_getaffinity(0, sizeof all_cpus, &all_cpus), "find the usable CPUs");
    const unsigned usable_cpus = sched::usable_cpus();
    const Eal eal(options.eal);
    const unsigned count = rte_lcore_count();
    if (count > abi::kMaxWorkers)
        fail(EINVAL, "EAL has {} lcores; choose at most {} with -l", count, abi::kMaxWorkers);

    const worker::FramePool pool(config::frames_needed(config, count));
    std::deque<worker::Worker> workers;
    while (workers.size() < count)
        workers.emplace_back(workers.size(), config.idle == config::Idle::poll);
    objects::Services services{pool, workers};
    std::optional<Duration> linger;
    if (options.linger) linger = std::chrono::seconds(*options.linger);
    server::Server server(services, config, attach_all(config, pool.get(), count),
                          {std::move(listener), group, linger, std::move(capture), options.pcap});
    const Telemetry telemetry(server);
    const objects::EventLoop::Watch stop(
        services.loop, signals.get(), [&] { services.loop.stop(); }, EPOLLIN | EPOLLET);

    if (const Fd ready(options.ready_fd); ready) check(::write(ready.get(), "", 1), "say ready");
    std::jthread control_plane([&] {
        ::sched_setaffinity(0, sizeof all_cpus, &all_cpus);
        ::pthread_setname_np(::pthread_self(), "uroce-control");
        server.run();
        for (worker::Worker& worker : workers) worker.stop();
    });
    Launch launch{workers, usable_cpus};
    rte_eal_mp_remote_launch(run_worker, &launch, CALL_MAIN);
    rte_eal_mp_wait_lcore();
    std::ignore = workers_finished.load();
    control_plane.join();
    return server.flush_capture() ? EXIT_FAILURE : EXIT_SUCCESS;
}

}  // namespace
}  // namespace uroce::app

int main(int argc, char** argv) {
    using namespace uroce;
    try {
        return app::serve(app::parse_options(argc, argv));
    } catch (const std::exception& error) {
        complain("dpdk-uroce", error.what());
        const auto* ours = dynamic_cast<const Error*>(&error);
        return ours && ours->code() == EADDRINUSE ? abi::kSocketTaken : EXIT_FAILURE;
    }
}
