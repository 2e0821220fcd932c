// One process's pins, and the two ways in which the daemon learns that their pages have changed:
// from the shim, which announces a change and then gives its outcome, and from the kernel.
//
// The kernel reports a munmap or mremap some time after it, when another thread may have the
// address already. So the shim's word counts wherever it has given one.
#pragma once

#include <pthread.h>

#include <list>
#include <set>
#include <vector>

#include "base/time.hpp"
#include "dma/pin.hpp"
#include "dma/userfaults.hpp"

namespace uroce::dma {

class PinTable {
public:
    // While this exists, no pin of the table changes. It takes a null table too.
    class Access {
    public:
        Access(PinTable* table, Direction direction);
        Access(const Access&) = delete;
        ~Access();

    private:
        PinTable* table_;
    };

    explicit PinTable(Userfaults userfaults) : userfaults_(std::move(userfaults)) {}

    // The process has one for each context. It must be detached before it goes.
    void attach(abi::MemoryStatus& status);
    void detach(abi::MemoryStatus& status);

    // While it is readable, a thread of the process waits for catch_up. -1 if there is none.
    int descriptor() const { return userfaults_.descriptor(); }
    // Any thread may call this.
    void catch_up();

    // For the commands of these names.
    uint32_t begin_change(abi::MemoryStatus& status, Interval pages, bool discards);
    void yield_userfaults(Interval pages);

private:
    friend class Pin;

    // A process can hold a worker up for this long.
    static constexpr Duration kLongestChange = std::chrono::milliseconds(250);

    // A watched mapping never joins a later neighbour, and Linux allows a process 65,530.
    static constexpr size_t kMostWatched = 8192;

    // Writers go first, or two busy workers could keep them out for ever.
    struct Lock {
        void lock() { ::pthread_rwlock_wrlock(&value); }
        void unlock() { ::pthread_rwlock_unlock(&value); }
        void lock_shared() { ::pthread_rwlock_rdlock(&value); }
        void unlock_shared() { unlock(); }
        pthread_rwlock_t value = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
    };

    // One that the shim has announced.
    struct Change {
        abi::MemoryStatus* status;
        uint32_t outcome;
        Interval pages;
        bool discards;
        std::vector<Pin*> pins;  // sorted
        Time deadline;
        // What the kernel has said meanwhile, for when the outcome is overdue.
        std::optional<Userfaults::Event> report;
    };

    void add(Pin& pin);
    void remove(Pin& pin);
    // Calls `attempt`, under the lock, until it succeeds or no change can explain its failure.
    void retry_while_changing(const Pin& pin, const std::function<bool()>& attempt);

    // These need the lock.
    void apply_news();
    void apply(const Userfaults::Event& event);
    // The oldest open change that the pin has in these pages.
    Change* change_of(const Pin& pin, Interval pages);
    void finish_changes();
    bool finish_if_done(Change& change);
    void follow(Pin& pin, const Userfaults::Event& event);
    bool watch(const Pin& pin);
    void forget_watched(Interval pages);
    // Whether the pages that pins had here have left, and the kernel has yet to say where to.
    bool is_vacated(Interval pages) const;
    void relocate(Pin& pin, Interval pages, std::optional<uint64_t> to);
    // Valid until the next call.
    const std::vector<Pin*>& overlapping(Interval pages);

    Lock lock_;
    const Userfaults userfaults_;
    IntervalSet<Pin> pins_;
    std::set<uint64_t> watched_starts_;  // roughly: it only keeps the count
    size_t pin_count_ = 0;
    std::vector<Pin*> found_;  // with room for all, since an event cannot be read twice
    std::set<abi::MemoryStatus*> statuses_;
    std::list<Change> changes_;
    uint64_t last_serial_ = 0;
    // Later pins came to their address while some change was yet to be reported, which may be that
    // of the mapping that was there before.
    uint64_t last_certain_ = 0;
};

}  // namespace uroce::dma
