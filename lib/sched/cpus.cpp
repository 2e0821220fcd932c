#include "sched/cpus.hpp"

#include <sched.h>

#include <climits>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <vector>

#include "base/error.hpp"

namespace uroce::sched {
namespace {

enum class CgroupVersion : uint8_t { v1, v2 };

// A mount of the hierarchy that may have the cpu controller.
struct CgroupMount {
    CgroupVersion version;
    std::string root;  // the cgroup that it shows at `folder`; in a container, often not the top
    std::string folder;
};

std::vector<std::string> split(const std::string& text, char separator) {
    std::vector<std::string> parts;
    std::istringstream stream(text);
    for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
    return parts;
}

bool lists_cpu(const std::string& controllers) {
    return std::ranges::count(split(controllers, ','), "cpu") > 0;
}

// Linux writes a space, tab, newline or backslash in a mount's paths as \ and three octal digits.
std::string unescaped(std::string path) {
    for (size_t at = path.find('\\'); at != path.npos; at = path.find('\\', at + 1)) {
        const auto byte =
            static_cast<char>(std::strtol(path.substr(at + 1, 3).c_str(), nullptr, 8));
        path.replace(at, 4, 1, byte);
    }
    return path;
}

// A line is "ID PARENT DEVICE ROOT FOLDER OPTIONS [TAG]... - TYPE SOURCE CONTROLLERS".
std::vector<CgroupMount> cgroup_mounts(const std::string& mountinfo) {
    std::vector<CgroupMount> mounts;
    for (const std::string& line : split(mountinfo, '\n')) {
        const std::vector<std::string> fields = split(line, ' ');
        if (fields.size() < 10) continue;
        const std::string& type = fields[fields.size() - 3];
        if (type == "cgroup2" || (type == "cgroup" && lists_cpu(fields.back())))
            mounts.push_back({type == "cgroup2" ? CgroupVersion::v2 : CgroupVersion::v1,
                              unescaped(fields[3]), unescaped(fields[4])});
    }
    return mounts;
}

// A line is "ID:CONTROLLERS:PATH". That of v2 lists no controllers.
std::optional<std::string> own_cgroup(const std::string& memberships, CgroupVersion version) {
    for (const std::string& line : split(memberships, '\n')) {
        const std::vector<std::string> fields = split(line, ':');
        if (fields.size() >= 3 &&
            (version == CgroupVersion::v2 ? fields[1].empty() : lists_cpu(fields[1])))
            return line.substr(fields[0].size() + fields[1].size() + 2);
    }
    return std::nullopt;
}

// The folders from the top of the mount down to `cgroup`. None if the mount does not show it.
std::vector<std::string> folders_down_to(const std::string& cgroup, const CgroupMount& mount) {
    const std::vector<std::string> names = split(cgroup, '/');
    const std::vector<std::string> root = split(mount.root, '/');
    auto [name, unmatched] = std::ranges::mismatch(names, root);
    // A path has ".." if it leaves the process's cgroup namespace.
    if (unmatched != root.end() || std::count(name, names.end(), "..")) return {};
    std::vector<std::string> folders{mount.folder};
    for (; name != names.end(); ++name) folders.push_back(folders.back() + '/' + *name);
    return folders;
}

// Both versions give microseconds of CPU time in each period. No limit is "max" or -1.
std::optional<unsigned> quota_in(const std::string& folder, CgroupVersion version,
                                 const ReadFile& read) {
    std::istringstream numbers(version == CgroupVersion::v2
                                   ? read(folder + "/cpu.max")
                                   : read(folder + "/cpu.cfs_quota_us") + ' ' +
                                         read(folder + "/cpu.cfs_period_us"));
    int64_t quota = 0, period = 0;
    if (!(numbers >> quota >> period) || quota <= 0 || period <= 0) return std::nullopt;
    return std::clamp<int64_t>(quota / period, 1, UINT_MAX);
}

std::string read_or_nothing(const std::string& path) {
    std::ostringstream content;
    content << std::ifstream(path).rdbuf();
    return content.str();
}

}  // namespace

std::optional<unsigned> cpu_quota(const ReadFile& read) {
    const std::string memberships = read("/proc/self/cgroup");
    std::optional<unsigned> tightest;
    for (const CgroupMount& mount : cgroup_mounts(read("/proc/self/mountinfo"))) {
        const std::optional<std::string> cgroup = own_cgroup(memberships, mount.version);
        if (!cgroup) continue;
        for (const std::string& folder : folders_down_to(*cgroup, mount))
            if (const auto quota = quota_in(folder, mount.version, read))
                tightest = std::min(*quota, tightest.value_or(UINT_MAX));
    }
    return tightest;
}

unsigned usable_cpus() {
    cpu_set_t affinity;
    check(::sched_getaffinity(0, sizeof affinity, &affinity), "find the usable CPUs");
    return std::min<unsigned>(CPU_COUNT(&affinity), cpu_quota(read_or_nothing).value_or(UINT_MAX));
}

}  // namespace uroce::sched
