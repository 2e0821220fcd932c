// How everything off the data path fails: an errno value, and the reason in words.
#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace uroce {

class Error : public std::runtime_error {
public:
    Error(int code, const std::string& reason) : std::runtime_error(reason), code_(code) {}
    int code() const { return code_; }

private:
    int code_;
};

// A failure that is no misuse, whatever its code: an injected one, or the answer to a probe.
class Blameless : public Error {
public:
    using Error::Error;
};

template <class... Args>
[[noreturn]] void fail(int code, fmt::format_string<Args...> format, Args&&... args) {
    throw Error(code, fmt::format(format, std::forward<Args>(args)...));
}

// Passes on the result of a system call, or throws its errno.
template <class Result>
Result check(Result result, std::string_view action) {
    if (result < 0) {
        const int code = errno;
        fail(code, "{}: {}", action, std::strerror(code));
    }
    return result;
}

}  // namespace uroce
