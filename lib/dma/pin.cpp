#include "dma/pin.hpp"

#include <algorithm>
#include <mutex>
#include <shared_mutex>

#include "base/best_effort.hpp"
#include "base/pages.hpp"
#include "dma/pin_table.hpp"

namespace uroce::dma {

using abi::RegionState;

Pin::Pin(PinTable& table, Setup setup)
    : table_(table), setup_(std::move(setup)), bounds_(setup_.pages) {
    if (!setup_.is_out_of_reach) table_.add(*this);
}

Pin::~Pin() {
    if (!setup_.is_out_of_reach) table_.remove(*this);
}

void Pin::publish_state() const {
    const std::shared_lock lock(table_.lock_);
    setup_.status.region(setup_.region_number) = is_shared()   ? RegionState::absent
                                                 : is_changed_ ? RegionState::changed
                                                               : RegionState::intact;
}

bool Pin::move(Interval pages, uint64_t to) {
    if (setup_.is_out_of_reach) return false;
    const std::scoped_lock lock(table_.lock_);
    table_.relocate(*this, pages, to);
    return true;
}

Pin::Piece Pin::find(uint64_t address) const {
    if (!is_changed_) return {address, UINT64_MAX};
    const auto next = extents_.upper_bound(address);
    if (next != extents_.begin()) {
        const auto& [origin, extent] = *std::prev(next);
        if (const uint64_t offset = address - origin; offset < extent.length)
            return {extent.address + offset, extent.length - offset};
    }
    return {std::nullopt, next == extents_.end() ? UINT64_MAX : next->first - address};
}

bool Pin::transfer(Direction direction, uint64_t address, std::span<uint8_t> bytes) {
    while (!bytes.empty()) {
        const size_t done = transfer_piece(direction, address, bytes);
        if (done == 0) return false;
        address += done;
        bytes = bytes.subspan(done);
    }
    return true;
}

size_t Pin::transfer_piece(Direction direction, uint64_t address, std::span<uint8_t> bytes) {
    AddressSpace& space = setup_.space;
    size_t size = 0;
    size_t moved = 0;
    bool may_be_there = false;
    table_.retry_while_changing(*this, [&] {
        const Piece piece = find(address);
        size = std::min<uint64_t>(piece.length, bytes.size());
        may_be_there = false;
        if (!piece.address) return true;
        void* remote = reinterpret_cast<void*>(*piece.address);
        moved = space.force(direction, {bytes.data(), size}, {remote, size});
        if (moved > 0) return true;
        // A page that is there but takes no write is not lost, and its bytes must not be. Nor is
        // one that may have moved.
        char byte = 0;
        may_be_there =
            changes_under_way_ > 0 || space.force(Direction::read, {&byte, 1}, {remote, 1}) == 1;
        size = std::min<uint64_t>(size, page_end(address + 1) - address);
        return false;
    });
    if (moved > 0 || direction == Direction::read || may_be_there || !space.exists()) return moved;
    if (!explained_.exchange(true))
        explained_ = best_effort([&] { setup_.explain_discard(address); });
    return size;
}

void Pin::note_change() {
    if (is_changed_) return;
    extents_[setup_.pages.from] = {setup_.pages.size(), setup_.pages.from};
    is_changed_ = true;
    if (!is_shared()) setup_.status.region(setup_.region_number) = RegionState::changed;
}

bool Pin::has_pages_in(Interval pages) const {
    if (!has_moved_) return !(bounds_ & pages).empty();
    return std::ranges::any_of(extents_, [&](const auto& entry) {
        const Extent& extent = entry.second;
        return !(Interval{extent.address, extent.address + extent.length} & pages).empty();
    });
}

bool Pin::has_pages_in_place() const {
    return !is_changed_ || std::ranges::any_of(extents_, [](const auto& entry) {
        return entry.first == entry.second.address;
    });
}

void Pin::relocate(Interval pages, std::optional<uint64_t> to) {
    note_change();
    // Until something moves, the extents are in the order of their present addresses too.
    auto at = has_moved_ ? extents_.begin() : extents_.upper_bound(pages.from);
    if (at != extents_.begin()) --at;
    const auto end = has_moved_ ? extents_.end() : extents_.lower_bound(pages.to);
    std::map<uint64_t, Extent> parts;
    while (at != end) {
        const auto [origin, extent] = *at;
        const Interval now{extent.address, extent.address + extent.length};
        const Interval hit = now & pages;
        if (hit.empty()) {
            ++at;
            continue;
        }
        const auto keep = [&, origin = origin](Interval part, uint64_t address) {
            if (!part.empty()) parts[origin + (part.from - now.from)] = {part.size(), address};
        };
        keep({now.from, hit.from}, now.from);
        keep({hit.to, now.to}, hit.to);
        if (to) {
            const uint64_t address = *to + (hit.from - pages.from);
            keep(hit, address);
            bounds_ = bounds_ | Interval{address, address + hit.size()};
            has_moved_ = true;
        }
        at = extents_.erase(at);
    }
    extents_.merge(parts);
}

}  // namespace uroce::dma
