// The kernel's word on a process's mappings, through userfaultfd.
//
// Mappings are registered for write protection, which is never set. So no page fault comes here,
// but munmap, mremap and MADV_DONTNEED do, and their thread waits until the event is read.
#pragma once

#include <optional>

#include "base/fd.hpp"
#include "base/interval_set.hpp"

namespace uroce::dma {

class Userfaults {
public:
    struct Event {
        enum Kind : uint8_t { unmapped, discarded, moved };
        Kind kind;
        Interval pages;
        uint64_t moved_to = 0;
    };

    // Takes two new userfaultfds of one process. Without them, it watches nothing.
    Userfaults(Fd events, Fd probe);

    explicit operator bool() const { return static_cast<bool>(events_); }
    int descriptor() const { return events_.get(); }

    // Fails on a kind of mapping that this kernel cannot watch, or that another has taken.
    bool watch(Interval pages) const;
    void unwatch(Interval pages) const;
    // Whether any of the pages is. A new mapping never is, even where a watched one was.
    bool is_watched(Interval pages) const;

    // Whether a thread is between the start of a change and its return. A munmap or mremap is
    // reported only after it has happened.
    bool is_changing() const;
    // Lets the thread that caused it go on.
    std::optional<Event> read() const;

private:
    Fd events_;
    Fd probe_;
};

}  // namespace uroce::dma
