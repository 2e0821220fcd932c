// A queue's size, as the program asked for it and as it was granted.
#pragma once

#include <cerrno>
#include <cstdint>
#include <utility>

#include "base/error.hpp"
#include "shim/saved_errno.hpp"

namespace uroce::verbs {

// Explains something that a ConnectX lets pass, as the misuse that it is. The verb goes on.
template <class Host, class... Args>
[[gnu::cold, gnu::noinline]] void tolerate(Host& host, fmt::format_string<Args...> format,
                                           const Args&... args) {
    const shim::SavedErrno saved_errno;
    host.template fail_verb<Args...>(EINVAL, format, args...);
}

class Allowance {
public:
    Allowance() = default;
    Allowance(uint32_t asked, uint32_t granted) : unremarked_(asked), granted_(granted) {}

    uint32_t granted() const { return granted_; }
    bool needs_no_spare(uint64_t used) const { return used <= unremarked_; }
    // Whether `used` fits. The first time that it needs the spare room, calls explain(asked).
    template <class Explain>
    bool admits(uint64_t used, Explain explain) {
        if (needs_no_spare(used)) [[likely]]
            return true;
        if (used > granted_) return false;
        explain(std::exchange(unremarked_, granted_));
        return true;
    }

private:
    uint32_t unremarked_ = 0;
    uint32_t granted_ = 0;
};

}  // namespace uroce::verbs
