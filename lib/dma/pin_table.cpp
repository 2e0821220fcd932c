#include "dma/pin_table.hpp"

#include <bitset>
#include <mutex>
#include <shared_mutex>

#include "base/error.hpp"
#include "base/pages.hpp"
#include "sched/thread.hpp"
#include "sched/waits.hpp"

namespace uroce::dma {

// An address that was just unmapped may be another thread's already, so a write first looks for a
// report. It doesn't wait long, because a process that never stops changing must still get its
// data.
PinTable::Access::Access(PinTable* table, Direction direction) : table_(table) {
    if (!table) return;
    const unsigned most_looks = direction == Direction::write ? 3 : 0;
    for (unsigned looks = 0; looks < most_looks && table->userfaults_.is_changing(); ++looks) {
        sched::perform(sched::kForMemoryChange.after(looks));
        table->catch_up();
    }
    table->lock_.lock_shared();
}

PinTable::Access::~Access() {
    if (table_) table_->lock_.unlock_shared();
}

void PinTable::attach(abi::MemoryStatus& status) {
    const std::scoped_lock lock(lock_);
    statuses_.insert(&status);
}

void PinTable::detach(abi::MemoryStatus& status) {
    const std::scoped_lock lock(lock_);
    statuses_.erase(&status);
    changes_.remove_if([&](const Change& change) { return change.status == &status; });
}

void PinTable::add(Pin& pin) {
    auto node = IntervalSet<Pin>::make_node(pin.bounds_, &pin);
    const std::scoped_lock lock(lock_);
    found_.reserve(std::bit_ceil(pin_count_ + 1));
    if (userfaults_ && !pin.is_shared()) {
        const bool is_changing = userfaults_.is_changing();
        if (is_changing && is_vacated(pin.bounds_))
            for (Pin* older : overlapping(pin.bounds_)) older->serial_ = 0;
        pin.is_watched_ = watch(pin);
        pin.serial_ = ++last_serial_;
        if (!is_changing) last_certain_ = last_serial_;
    }
    pins_.insert(std::move(node));
    ++pin_count_;
}

// Watching part of a mapping would split it, and mremap fails across a split.
bool PinTable::watch(const Pin& pin) {
    const Interval mappings = pin.setup_.mappings | pin.bounds_;
    if (watched_starts_.size() >= kMostWatched && !watched_starts_.contains(mappings.from))
        return false;
    forget_watched(mappings);
    watched_starts_.insert(mappings.from);
    return userfaults_.watch(mappings) || userfaults_.watch(pin.bounds_);
}

void PinTable::forget_watched(Interval pages) {
    if (pages.empty()) return;
    watched_starts_.erase(watched_starts_.lower_bound(pages.from),
                          watched_starts_.lower_bound(pages.to));
}

void PinTable::remove(Pin& pin) {
    const std::scoped_lock lock(lock_);
    if (!changes_.empty()) apply_news();
    pins_.extract(pin.bounds_, &pin);
    --pin_count_;
    for (Change& change : changes_) std::erase(change.pins, &pin);
    // A completion that is polled later then lands at its address, as with mlx5. If no page is left
    // there, the state stays `changed`, and it lands nowhere.
    if (pin.has_pages_in_place())
        pin.setup_.status.region(pin.setup_.region_number) = abi::RegionState::absent;
}

uint32_t PinTable::begin_change(abi::MemoryStatus& status, Interval pages, bool discards) {
    const std::scoped_lock lock(lock_);
    apply_news();
    std::bitset<abi::MemoryStatus::kMaxChanges> taken;
    for (const Change& change : changes_)
        if (change.status == &status) taken.set(change.outcome);
    if (taken.all()) fail(ENOMEM, "{} changes of registered memory are under way", taken.size());
    uint32_t outcome = 0;
    while (taken[outcome]) ++outcome;

    std::vector<Pin*> pins = overlapping(pages);
    const bool are_gone = !pins.empty() && userfaults_.is_changing() && is_vacated(pages);
    std::erase_if(pins, [&](const Pin* pin) {
        return !pin->belongs_to(status) || !pin->has_pages_in(pages) ||
               (are_gone && pin->is_watched_);
    });
    std::ranges::sort(pins);
    for (Pin* pin : pins) pin->note_change();
    status.changes[outcome].done = 0;
    changes_.push_back({&status, outcome, pages, discards, pins, Clock::now() + kLongestChange});
    for (Pin* pin : pins) ++pin->changes_under_way_;
    return outcome;
}

void PinTable::yield_userfaults(Interval pages) {
    const std::scoped_lock lock(lock_);
    apply_news();
    userfaults_.unwatch(pages);
    for (Pin* pin : overlapping(pages)) pin->is_watched_ = false;
}

void PinTable::catch_up() {
    const std::scoped_lock lock(lock_);
    apply_news();
}

void PinTable::retry_while_changing(const Pin& pin, const std::function<bool()>& attempt) {
    const Time deadline = Clock::now() + kLongestChange;
    for (unsigned tries = 0;; ++tries) {
        sched::perform(sched::kForMemoryChange.after(tries));
        const Time now = Clock::now();
        if (tries > 0) catch_up();
        const std::shared_lock lock(lock_);
        const auto holds_up = [&](const Change& change) {
            return now < std::min(change.deadline, deadline) &&
                   std::ranges::binary_search(change.pins, &pin);
        };
        if (pin.changes_under_way_ > 0 && (tries == 0 || std::ranges::any_of(changes_, holds_up)))
            continue;
        // With the lock held no event is read, so one that explains a failure is still pending.
        if (attempt() || !pin.is_watched_ || now > deadline || !userfaults_.is_changing()) return;
    }
}

void PinTable::apply_news() {
    if (userfaults_) {
        // Reading lets the program go on, perhaps straight to a post from that memory.
        for (abi::MemoryStatus* status : statuses_) status->updating = 1;
        while (const auto event = userfaults_.read()) {
            finish_changes();
            apply(*event);
        }
        for (abi::MemoryStatus* status : statuses_) status->updating = 0;
    }
    finish_changes();
}

// A new mapping is never watched.
bool PinTable::is_vacated(Interval pages) const { return !userfaults_.is_watched(pages); }

void PinTable::apply(const Userfaults::Event& event) {
    using Event = Userfaults::Event;
    if (event.kind == Event::unmapped) forget_watched(event.pages);
    for (Pin* pin : overlapping(event.pages)) {
        if (!pin->is_watched_ || !pin->has_pages_in(event.pages)) continue;
        if (Change* change = change_of(*pin, event.pages)) {
            if (!change->report || event.kind == Event::moved) change->report = event;
        } else if (event.kind == Event::discarded || pin->serial_ <= last_certain_ ||
                   is_vacated(pin->bounds_ & event.pages)) {
            follow(*pin, event);
        }
    }
}

void PinTable::follow(Pin& pin, const Userfaults::Event& event) {
    using Event = Userfaults::Event;
    if (event.kind == Event::discarded && pin.setup_.survives_discard) return;
    relocate(pin, event.pages,
             event.kind == Event::moved ? std::optional(event.moved_to) : std::nullopt);
}

PinTable::Change* PinTable::change_of(const Pin& pin, Interval pages) {
    if (pin.changes_under_way_ == 0) return nullptr;
    for (Change& change : changes_)
        if (!(change.pages & pages).empty() && std::ranges::binary_search(change.pins, &pin))
            return &change;
    return nullptr;
}

void PinTable::finish_changes() {
    for (auto change = changes_.begin(); change != changes_.end();)
        change = finish_if_done(*change) ? changes_.erase(change) : std::next(change);
}

bool PinTable::finish_if_done(Change& change) {
    const abi::ChangeOutcome& outcome = change.status->changes[change.outcome];
    const Interval pages = change.pages;
    // An earlier change may have taken the pin away, and so have freed the address for this one.
    const auto comes_later = [&](const Pin* pin) { return change_of(*pin, pages) != &change; };
    if (!outcome.done || std::ranges::any_of(change.pins, comes_later)) {
        // The program has been stopped on its way back from the kernel.
        if (change.report && Clock::now() >= change.deadline) {
            const Userfaults::Event event = *std::exchange(change.report, std::nullopt);
            if (event.kind == Userfaults::Event::discarded || is_vacated(pages & event.pages))
                for (Pin* pin : change.pins) follow(*pin, event);
        }
        return false;
    }
    const Interval kept{pages.from, pages.from + std::min(page_start(outcome.kept), pages.size())};
    const uint64_t now_at = std::min(page_start(outcome.now_at), ~kept.size());
    for (Pin* pin : change.pins) {
        --pin->changes_under_way_;
        if (change.discards && pin->setup_.survives_discard) continue;
        relocate(*pin, {kept.to, pages.to}, std::nullopt);
        if (now_at != kept.from) relocate(*pin, kept, now_at);
    }
    return true;
}

void PinTable::relocate(Pin& pin, Interval pages, std::optional<uint64_t> to) {
    if (pages.empty() || !pin.has_pages_in(pages)) return;
    auto node = pins_.extract(pin.bounds_, &pin);
    try {
        pin.relocate(pages, to);
    } catch (const std::bad_alloc&) {
        // With no memory to say which pages are left, none can be trusted.
        pin.extents_.clear();
        pin.is_changed_ = true;
    }
    if (to) pin.serial_ = ++last_serial_;
    node.value() = {pin.bounds_.from, pin.bounds_.to, &pin};
    pins_.insert(std::move(node));
}

const std::vector<Pin*>& PinTable::overlapping(Interval pages) {
    found_.clear();
    pins_.any_overlap(pages, [&](Pin* pin) {
        found_.push_back(pin);
        return false;
    });
    return found_;
}

}  // namespace uroce::dma
