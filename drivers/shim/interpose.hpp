// Standing in for functions of the C library.
#pragma once

#include <dlfcn.h>

#include <atomic>
#include <string_view>

namespace uroce::shim {

// The current version of each function that we stand in for and that has an older one with other
// behaviour. dts/test_preload.py checks that none is missing.
constexpr const char* current_version(std::string_view name) {
    return name == "realpath" ? "GLIBC_2.3" : nullptr;
}

// Null if no library holds it.
template <class T>
const void* library_of(T* symbol) {
    Dl_info found{};
    return ::dladdr(reinterpret_cast<const void*>(symbol), &found) ? found.dli_fbase : nullptr;
}

// Before glibc 2.36, dlsym finds the oldest version of a function. dlvsym alone won't do, because
// it passes over the wrappers of other preloaded libraries.
inline void* find_next(const char* name) {
    void* next = ::dlsym(RTLD_NEXT, name);
    const char* version = current_version(name);
    if (!version) return next;
    void* current = ::dlvsym(RTLD_NEXT, name, version);
    if (!current) ::dlerror();  // an architecture that never had the old one
    return current && library_of(current) == library_of(next) ? current : next;
}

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
            function = reinterpret_cast<Function*>(find_next(name_));
            function_.store(function, std::memory_order_relaxed);
        }
        return function;
    }

private:
    const char* name_;
    std::atomic<Function*> function_{nullptr};
};

}  // namespace uroce::shim

// NOLINTBEGIN(bugprone-macro-parentheses)

// Starts the definition of the symbol `name`, as our_NAME. The label keeps the C library's headers
// from renaming it, as they do open to open64.
#define UROCE_EXPORT_AS(Result, name, parameters)                                          \
    extern "C" [[gnu::visibility("default")]] Result our_##name parameters __asm__(#name); \
    Result our_##name parameters

// The same, and declares next_NAME. That is looked up when the library loads, because the first
// call may come where dlsym is unsafe: in a signal handler, or between dlopen and dlerror.
#define UROCE_INTERPOSE(Result, name, parameters)                               \
    static constinit uroce::shim::Next<Result parameters> next_##name{#name};   \
    [[gnu::constructor]] static void find_next_##name() { next_##name.find(); } \
    UROCE_EXPORT_AS(Result, name, parameters)

// NOLINTEND(bugprone-macro-parentheses)
