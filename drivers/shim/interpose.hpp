// Standing in for functions of the C library.
#pragma once

#include <dlfcn.h>

#include <atomic>

namespace uroce::shim {

// The definition that ours hides. It takes no lock and needs no constructor, because callers
// include allocators that are starting up, signal handlers and other libraries' constructors.
template <class Function>
class Next {
public:
    constexpr explicit Next(const char* name) : name_(name) {}

    template <class... Args>
    auto operator()(Args... args) {
        return find()(args...);
    }

    Function* find() {
        Function* function = function_.load(std::memory_order_relaxed);
        if (!function) {
            function = reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, name_));
            function_.store(function, std::memory_order_relaxed);
        }
        return function;
    }

private:
    const char* name_;
    std::atomic<Function*> function_{nullptr};
};

}  // namespace uroce::shim

// Starts the definition of the symbol `name`, as our_NAME, and declares next_NAME. The label keeps
// the C library's headers from renaming it, as they do open to open64.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define UROCE_INTERPOSE(Result, name, parameters)                                              \
    [[maybe_unused]] static constinit uroce::shim::Next<Result parameters> next_##name{#name}; \
    extern "C" [[gnu::visibility("default")]] Result our_##name parameters __asm__(#name);     \
    Result our_##name parameters
// NOLINTEND(bugprone-macro-parentheses)
