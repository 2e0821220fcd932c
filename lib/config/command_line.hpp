// What the command lines of `uroce` and `dpdk-uroce` have in common.
#pragma once

#include <CLI/CLI.hpp>
#include <cmath>
#include <limits>

#include "base/text.hpp"
#include "config/help.hpp"

namespace uroce {

// Before any subcommand is added, so that they inherit this.
inline void set_up_command_line(CLI::App& app, const std::string& program) {
    app.formatter_fn(help::format);
    app.set_help_flag("-h,--help", "Print this help");
    app.set_version_flag("--version", program + " " UROCE_VERSION, "Print the version");
    app.failure_message([](const CLI::App* /*command*/, const CLI::Error& error) {
        return printable(error.what()) + "\nRun with --help for more information.\n";
    });
}

// CLI11 lets nan pass any range, and wraps or clips a whole number that does not fit.
template <class Number>
std::string check_number(const std::string& text) {
    char* end = nullptr;
    errno = 0;
    if constexpr (std::is_floating_point_v<Number>) {
        const bool fits = std::isfinite(std::strtod(text.c_str(), &end)) && errno == 0;
        return fits && trim(end).empty() ? "" : quote(text) + " is not a number";
    } else {
        constexpr uint64_t kMost = std::numeric_limits<Number>::max();
        const bool fits = std::strtoull(text.c_str(), &end, 0) <= kMost && errno == 0;
        if (fits && trim(end).empty() && text.find('-') == text.npos) return "";
        return fmt::format("{} is not a whole number from 0 to {}", quote(text), kMost);
    }
}

template <class Value>
std::string check_value(const std::string& text) {
    if (text.empty()) return "it is empty";
    if constexpr (std::is_arithmetic_v<Value>)
        return check_number<Value>(text);
    else if constexpr (requires(Value value) { value.has_value(); })
        return check_value<typename Value::value_type>(text);
    else
        return "";
}

template <class Value>
CLI::Option* add_value(CLI::App* command, const char* name, const char* kind, Value& value,
                       const char* help) {
    return command->add_option(name, value, help)->type_name(kind)->check(check_value<Value>);
}

}  // namespace uroce
