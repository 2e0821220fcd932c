#include "server/descendants.hpp"

#include <poll.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <filesystem>
#include <fstream>
#include <unordered_set>

#include "base/error.hpp"

namespace uroce::server {
namespace {

// On a machine that never stops starting processes, the search must still end.
constexpr int kMostPasses = 16;

bool has_mark(pid_t pid, uint64_t mark) {
    constexpr std::string_view kName = "Max file locks";
    std::ifstream limits(fmt::format("/proc/{}/limits", pid));
    for (std::string line; std::getline(limits, line);)
        if (line.starts_with(kName)) return std::strtoull(&line[kName.size()], nullptr, 10) == mark;
    return false;
}

// Not a zombie, which keeps its limits.
Fd open_if_alive(pid_t pid) {
    Fd process(static_cast<int>(::syscall(SYS_pidfd_open, pid, 0)));
    pollfd ended{process.get(), POLLIN};
    return ::poll(&ended, 1, 0) == 0 ? std::move(process) : Fd();
}

}  // namespace

uint64_t mark_of(const Fd& listener) {
    struct stat status{};
    check(::fstat(listener.get(), &status), "look at the socket");
    return uint64_t{1} << 62 | status.st_ino;
}

Fd find_descendant(uint64_t mark) {
    std::unordered_set<pid_t> seen{0, ::getpid()};
    // One that forks and exits during a pass leaves a child that only the next pass lists.
    size_t seen_before = 0;
    for (int pass = 0; pass < kMostPasses && seen.size() > seen_before; ++pass) {
        seen_before = seen.size();
        std::error_code ignored;
        for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
            const auto pid =
                static_cast<pid_t>(std::strtol(entry.path().filename().c_str(), nullptr, 10));
            if (!seen.insert(pid).second || !has_mark(pid, mark)) continue;
            if (Fd process = open_if_alive(pid)) return process;
        }
    }
    return {};
}

}  // namespace uroce::server
