// The findings of `uroce doctor`, and its checks of the machine.
#pragma once

#include <fmt/core.h>

#include <cstdio>
#include <string_view>

#include "base/output.hpp"
#include "base/text.hpp"
#include "config/config.hpp"

namespace uroce::cli {

// Prints each finding at once, so that a check that hangs shows where.
class Findings {
public:
    void good(std::string_view topic, std::string_view what) { print("ok", topic, what); }
    void warn(std::string_view topic, std::string_view what, std::string_view fix) {
        print("warn", topic, what, fix);
    }
    void fail(std::string_view topic, std::string_view what, std::string_view fix = {}) {
        print("FAIL", topic, what, fix);
        failed_ = true;
    }
    bool failed() const { return failed_; }

private:
    static void print(std::string_view verdict, std::string_view topic, std::string_view what,
                      std::string_view fix = {}) {
        fmt::print("{:6}{:15}{}\n", verdict, topic, printable(what));
        if (!fix.empty()) fmt::print("{:21}fix: {}\n", "", printable(fix));
        flush_output();
    }

    bool failed_ = false;
};

// Whether this machine and user have what a daemon with this configuration needs.
void check_machine(const config::Config& config, Findings& findings);

}  // namespace uroce::cli
