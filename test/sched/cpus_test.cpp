// CPU quotas in made-up cgroup trees, and the workers that a machine gets.
#include "sched/cpus.hpp"

#include <sched.h>

#include <map>
#include <thread>

#include "support/catch.hpp"

namespace uroce::sched {
namespace {

using Files = std::map<std::string, std::string>;

constexpr unsigned kNoQuota = 0;
const std::string kOtherMounts =
    "22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"
    "23 22 0:5 / /proc rw - proc proc rw\n";
const std::string kV2 = "30 22 0:26 / /cg rw,nosuid shared:4 master:2 - cgroup2 cgroup2 rw\n";
const std::string kV1 =
    "31 22 0:27 / /cg/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 22 0:28 / /cg/cpu rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n";

unsigned quota(const std::string& mounts, const std::string& memberships, Files files) {
    files["/proc/self/mountinfo"] = kOtherMounts + mounts;
    files["/proc/self/cgroup"] = memberships;
    return cpu_quota([&](const std::string& path) { return files[path]; }).value_or(kNoQuota);
}

Files v1_quotas(const Files& quota_by_folder) {
    Files files;
    for (const auto& [folder, microseconds] : quota_by_folder) {
        files[folder + "/cpu.cfs_quota_us"] = microseconds + "\n";
        files[folder + "/cpu.cfs_period_us"] = "100000\n";
    }
    return files;
}

TEST_CASE("A quota counts whole CPUs, and at least one") {
    const auto [text, cpus] = GENERATE(table<std::string, unsigned>({
        {"400000 100000\n", 4},
        {"399999 100000\n", 3},
        {"150000 100000\n", 1},
        {"1000 100000\n", 1},
        {"100000 10000\n", 10},
        {"17592186044415 1000\n", UINT32_MAX},
        {"max 100000\n", kNoQuota},
        {"100000 0\n", kNoQuota},
        {"100000\n", kNoQuota},
        {"", kNoQuota},
    }));
    CAPTURE(text);
    CHECK(quota(kV2, "0::/job\n", {{"/cg/job/cpu.max", text}}) == cpus);
}

TEST_CASE("The tightest quota on the way to the root holds, and a sibling's does not") {
    const Files tree{{"/cg/a/cpu.max", "800000 100000"},
                     {"/cg/a/b/cpu.max", "300000 100000"},
                     {"/cg/a/b/c/cpu.max", "600000 100000"},
                     {"/cg/a/b/d/cpu.max", "200000 100000"},
                     {"/cg/a/e/cpu.max", "max 100000"}};
    CHECK(quota(kV2, "0::/a/b/c\n", tree) == 3);
    CHECK(quota(kV2, "0::/a/b/d\n", tree) == 2);
    CHECK(quota(kV2, "0::/a/e\n", tree) == 8);
    CHECK(quota(kV2, "0::/a/b/without-the-controller\n", tree) == 3);
    CHECK(quota(kV2, "0::/\n", tree) == kNoQuota);
}

TEST_CASE("In cgroup v1 only the cpu controller's hierarchy counts") {
    const Files tree = v1_quotas({{"/cg/cpu", "-1"},
                                  {"/cg/cpu/a", "500000"},
                                  {"/cg/cpu/a/b", "-1"},
                                  {"/cg/cpu/other", "100000"},
                                  {"/cg/cpuset/a/b", "100000"}});
    CHECK(quota(kV1, "4:cpuset:/other\n3:cpu,cpuacct:/a/b\n1:name=systemd:/other\n", tree) == 5);
    CHECK(quota(kV1, "4:cpuset:/other\n3:cpu,cpuacct:/\n", tree) == kNoQuota);
    // Beside a v2 hierarchy that has no controllers.
    CHECK(quota(kV2 + kV1, "3:cpu,cpuacct:/a\n0::/other\n", tree) == 5);
}

TEST_CASE("A container with a cgroup namespace has its quota at the top of the mount") {
    const Files tree{{"/cg/cpu.max", "200000 100000"}};
    CHECK(quota(kV2, "0::/\n", tree) == 2);
    CHECK(quota(kV2, "0::/init.scope\n", tree) == 2);
    // A process that has been moved out of the container.
    CHECK(quota(kV2, "0::/../elsewhere\n", tree) == kNoQuota);
}

TEST_CASE("A container without a cgroup namespace has only its own part mounted") {
    const std::string mount = "32 22 0:28 /pods/one /cg/cpu ro - cgroup cgroup rw,cpu\n";
    const Files tree = v1_quotas({{"/cg/cpu", "600000"}, {"/cg/cpu/inner", "200000"}});
    CHECK(quota(mount, "3:cpu:/pods/one\n", tree) == 6);
    CHECK(quota(mount, "3:cpu:/pods/one/inner\n", tree) == 2);
    CHECK(quota(mount, "3:cpu:/pods/one-more\n", tree) == kNoQuota);
    CHECK(quota(mount, "3:cpu:/pods\n", tree) == kNoQuota);
}

TEST_CASE("Paths may hold spaces, backslashes and colons") {
    const std::string mount = R"(30 22 0:26 /a\134x2db /my\040cg rw - cgroup2 none rw)";
    CHECK(quota(mount, R"(0::/a\x2db/c:d e)", {{"/my cg/c:d e/cpu.max", "700000 100000"}}) == 7);
}

TEST_CASE("Missing or damaged files mean no quota") {
    const Files tree{{"/cg/cpu.max", "200000 100000"}};
    CHECK(quota("", "0::/\n", tree) == kNoQuota);
    CHECK(quota(kV2, "", tree) == kNoQuota);
    CHECK(quota(kV2, "0:\n::\n\n", tree) == kNoQuota);
    CHECK(quota("- cgroup2 none rw\n1 2 3 \\ \\0 rw - cgroup2 none rw", "0::/", tree) == kNoQuota);
}

TEST_CASE("A thread that is pinned has one CPU") {
    unsigned cpus = 0;
    std::thread([&] {
        cpu_set_t one;
        CPU_ZERO(&one);
        CPU_SET(::sched_getcpu(), &one);
        if (::sched_setaffinity(0, sizeof one, &one) == 0) cpus = usable_cpus();
    }).join();
    CHECK(cpus == 1);
}

TEST_CASE("There is a worker for every four CPUs, and from one to four") {
    const auto [cpus, workers] = GENERATE(table<unsigned, unsigned>(
        {{1, 1}, {2, 1}, {7, 1}, {8, 2}, {11, 2}, {12, 3}, {15, 3}, {16, 4}, {384, 4}}));
    CHECK(workers_for(cpus) == workers);
}

}  // namespace
}  // namespace uroce::sched
