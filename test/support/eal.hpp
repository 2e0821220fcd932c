#pragma once

#include <rte_eal.h>
#include <sched.h>

#include <array>
#include <future>
#include <string>

#include "support/catch.hpp"

namespace uroce::test {

// Starts DPDK once, without huge pages. EAL pins the thread that starts it and gives it a private
// cache in each mbuf pool. The tests want neither, so another thread does it.
inline void start_eal() {
    const auto start = [] {
        const std::string lcore = "--lcores=0@" + std::to_string(sched_getcpu());
        std::array words{
            "unit-test",      "--no-huge",         "-m",         "64", "--no-pci", "--no-shconf",
            "--no-telemetry", "--log-level=error", lcore.c_str()};
        return rte_eal_init(words.size(), const_cast<char**>(words.data()));
    };
    static const int result = std::async(std::launch::async, start).get();
    REQUIRE(result >= 0);
}

struct NeedsEal {
    NeedsEal() { start_eal(); }
};

}  // namespace uroce::test
