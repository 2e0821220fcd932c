// What the verbs library knows of the process as a whole.
//
// No lock is held across a fork, since other libraries' handlers run then. The child starts afresh
// instead: whatever a lock guards is either replaced there, or whole at every instant.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <utility>

#include "abi/commands.hpp"
#include "shim/signals.hpp"

namespace uroce::verbs {

class Context;

// Random, and new in a forked child.
abi::Token process_token();
// How many times this process and its ancestors have forked.
uint64_t fork_count();

// Marks a thread that holds a lock which the wrappers of munmap and the like need. They stand aside
// if this thread calls them.
class InsideShim {
public:
    InsideShim() : was_(std::exchange(inside_, true)) {}
    InsideShim(const InsideShim&) = delete;
    ~InsideShim() { inside_ = was_; }

    static bool now() { return inside_; }

private:
    [[gnu::tls_model("initial-exec")]] static inline thread_local bool inside_ = false;
    bool was_;
};

// Guards the list of contexts and their registered ranges. An allocator may want it with its own
// lock held, so nothing may allocate or free under it. A garbage collector stops threads with a
// signal and then calls mprotect, so no handler runs under it.
class ProcessLock : shim::DeferredSignals, InsideShim {
public:
    enum class During : uint8_t { brief_work, command };

    explicit ProcessLock(During during = During::brief_work);
    ~ProcessLock();

    Context*& first_context() const;
};

}  // namespace uroce::verbs
