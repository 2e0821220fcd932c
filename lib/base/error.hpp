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

// Whether a reason says which call failed. If it does not, the daemon puts the verb before it.
enum class NamesCall : bool { no, yes };

class Error : public std::runtime_error {
public:
    Error(int code, const std::string& reason, NamesCall names_call = NamesCall::no)
        : std::runtime_error(reason), code_(code), names_call_(names_call) {}
    int code() const { return code_; }
    bool names_call() const { return names_call_ == NamesCall::yes; }

private:
    int code_;
    NamesCall names_call_;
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

template <class... Args>
[[noreturn]] void fail_naming_call(int code, fmt::format_string<Args...> format, Args&&... args) {
    throw Error(code, fmt::format(format, std::forward<Args>(args)...), NamesCall::yes);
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
