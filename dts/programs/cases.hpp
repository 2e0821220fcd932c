// For programs that run one named case, and fail by throwing.
#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <map>
#include <string_view>

#include "base/error.hpp"

#define REQUIRE(condition) \
    ((condition) ? void() : uroce::fail(EPROTO, "{}:{}: {}", __FILE__, __LINE__, #condition))

namespace cases {

using Table = std::map<std::string_view, void (*)()>;

inline void say(const char* line) {
    std::puts(line);
    std::fflush(stdout);
}

// Returns the child's id.
template <class Action>
pid_t in_child(Action action) {
    const pid_t child = uroce::check(::fork(), "fork");
    if (child != 0) return child;
    try {
        action();
    } catch (const std::exception& error) {
        std::fprintf(stderr, "child: %s\n", error.what());
        ::_exit(1);
    }
    ::_exit(0);
}

inline bool succeeds(pid_t child) {
    int status = -1;
    return ::waitpid(child, &status, 0) == child && status == 0;
}

// The whole of main().
inline int run(const Table& table, int argc, char** argv) try {
    if (argc != 2 || !table.contains(argv[1])) uroce::fail(EINVAL, "name one case");
    table.at(argv[1])();
    return 0;
} catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", argv[0], error.what());
    return 1;
}

}  // namespace cases
