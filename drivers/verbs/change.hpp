// Tells the daemon that the program is changing registered memory. See abi::BeginChange.
//
// Allocators and signal handlers get here, so this neither throws nor changes errno, and
// allocates only to replace descriptors that the program has closed.
// It holds no lock while it exists: the call that it surrounds may run other libraries' hooks.
#pragma once

#include <array>

#include "abi/memory.hpp"
#include "base/interval_set.hpp"
#include "shim/open_file.hpp"

namespace uroce::verbs {

class Context;

class Change {
public:
    explicit Change(Interval pages, bool discards = false);
    Change(const Change&) = delete;
    // Unless told otherwise, reports that the pages have stayed where they were.
    ~Change();

    void lose_all() { keep(0, pages_.from); }
    // The first `size` bytes are now at this address, and the rest are gone.
    void keep(uint64_t size, uint64_t now_at) {
        kept_ = std::min(size, pages_.size());
        now_at_ = now_at;
    }

private:
    const Interval pages_;
    uint64_t kept_ = pages_.size();
    uint64_t now_at_ = pages_.from;

    struct Told {
        Context* context;
        abi::ChangeOutcome* outcome;
    };
    // Twice as many contexts as a daemon has devices. Past them only the kernel reports.
    std::array<Told, 2 * abi::kMaxDevices> told_;
    size_t count_ = 0;
};

bool is_registered(Interval pages);
// That of any context. See MemoryMap.
shim::OpenFile spare_maps();
// See abi::YieldUserfaults.
void yield_userfaults(Interval pages);

}  // namespace uroce::verbs
