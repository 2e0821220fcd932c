// The memory that this process has registered in one context.
#pragma once

#include <atomic>
#include <map>
#include <memory>

#include "abi/memory.hpp"
#include "base/interval_set.hpp"
#include "base/store_once.hpp"
#include "verbs/copying.hpp"
#include "verbs/daemon_memory.hpp"
#include "verbs/mappings.hpp"
#include "verbs/process.hpp"
#include "verbs/readable_regions.hpp"

namespace uroce::verbs {

class Registrations {
public:
    explicit Registrations(const Fd& status_file)
        : status_(map_daemon_memory(status_file.get(), sizeof(abi::MemoryStatus))) {}
    Registrations(const Registrations&) = delete;
    ~Registrations() { count_ -= regions_.size(); }

    // Whether the wrappers have anything to look for.
    static bool exist() { return count_.load(std::memory_order_relaxed) > 0 && is_owner(); }
    // A mapping stays watched after its regions have gone.
    static bool have_existed() { return is_owner(); }
    static bool may_exist() { return count_.load(std::memory_order_relaxed) > 0; }
    // In a forked child, whose inherited regions name its parent's memory.
    static void forget_all() { count_ = 0; }
    void abandon() { next_abandoned_ = std::exchange(abandoned_, this); }

    abi::MemoryStatus& status() const { return status_.as<abi::MemoryStatus>(); }

    // Holds the memory that `add` needs, so that nothing can fail once the daemon has the region.
    struct Prepared;
    static Prepared prepare(const ibv_mr& region, const abi::RegisterRegion& definition);
    // Either may be called for a region that is not pinned, or not this process's.
    void add(const ibv_mr& region, const abi::RegisterRegion& definition, Prepared prepared,
             Aliases aliases);
    Aliases remove(const ibv_mr& region, bool keeps_pages);

    // May be true of pages that were registered once, and have moved.
    bool overlap(const ProcessLock& /*lock*/, Interval pages) const {
        return !(pages & moved_).empty() ||
               pages_.any_overlap(pages, [](const ibv_mr*) { return true; });
    }
    void note_move(const ProcessLock& /*lock*/, Interval to) { moved_ = moved_ | to; }

    // Whether the shim may copy to and from the region by itself.
    bool is_intact(uint32_t number) const {
        return !unreported_.load(std::memory_order_relaxed) && status().is_intact(number);
    }
    // For a change that the daemon could not be told of. From then on it makes every copy.
    static void note_unreported_change() { unreported_ = true; }

    // These copy a small payload, for a poll and for a post. False if the shim may not.
    bool scatter(const abi::Cqe& entry) const {
        const Copying copying;
        if (!is_intact(entry.target.region)) return false;
        store_few_once(reinterpret_cast<void*>(entry.target.address), entry.payload,
                       entry.byte_len);
        return true;
    }
    bool gather(const ibv_sge& sge, uint8_t* to) const {
        // Another thread could protect the pages in mid-copy. A NIC's read would not fault then.
        const uint8_t* from = __libc_single_threaded ? readable_.find(sge) : nullptr;
        if (!from || !is_intact(sge.lkey >> 8)) return false;
        std::copy_n(from, sge.length, to);
        return true;
    }

private:
    struct Entry {
        Interval pages;  // empty if one alias holds them all
        Aliases aliases;
    };

    // A child of vfork or of a raw clone has run no fork handler.
    static bool is_owner() { return owner_ == ::getpid(); }

    static inline std::atomic<size_t> count_ = 0;
    static inline std::atomic<pid_t> owner_ = 0;
    static inline std::atomic<bool> unreported_ = false;

    static inline Registrations* abandoned_ = nullptr;
    Registrations* next_abandoned_ = nullptr;

    const Mapping status_;
    ReadableRegions readable_;
    std::map<const ibv_mr*, Entry> regions_;
    IntervalSet<const ibv_mr> pages_;
    Interval moved_;
};

struct Registrations::Prepared {
    decltype(regions_)::node_type entry;
    decltype(pages_)::Node pages;
};

}  // namespace uroce::verbs
