// Stands in for pinning: follows a region's pages wherever the program moves them, and knows
// which are gone. A NIC would write into those unseen, so writes to them succeed and do nothing.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <optional>

#include "abi/memory.hpp"
#include "base/interval_set.hpp"
#include "dma/address_space.hpp"

namespace uroce::dma {

class Pin {
public:
    struct Setup {
        AddressSpace& space;
        Interval pages;
        // The whole mappings that hold the pages. Empty for shared memory.
        Interval mappings;
        // The space has a mapping of its own of these pages, which the program cannot change.
        bool is_out_of_reach = false;
        abi::MemoryStatus& status;
        uint32_t region_number = 0;
        // For the first write that is discarded. Any worker may call it.
        std::function<void(uint64_t address)> explain_discard;
        // MADV_DONTNEED takes nothing from shared memory, nor from a file that is only read.
        bool survives_discard = false;
    };

    Pin(PinTable& table, Setup setup);
    Pin(const Pin&) = delete;
    ~Pin();

    // Tells the shim whether it may reach the pages, once the region has no other pin.
    void publish_state() const;

    // Under a PinTable::Access: where these bytes are now, if they are all there, in one piece.
    std::optional<uint64_t> locate(uint64_t address, uint64_t length) const {
        if (!is_changed_) [[likely]]
            return address;
        const Piece piece = find(address);
        return changes_under_way_ == 0 && length <= piece.length ? piece.address : std::nullopt;
    }

    // The slow way, for what `locate` or a plain transfer could not do.
    bool transfer(Direction direction, uint64_t address, std::span<uint8_t> bytes);

    // False if the pin follows no pages.
    bool move(Interval pages, uint64_t to);

    bool belongs_to(const abi::MemoryStatus& status) const { return &status == &setup_.status; }

private:
    friend class PinTable;

    // Pages that lie together, and the address that they have now.
    struct Extent {
        uint64_t length;
        uint64_t address;
    };
    // From some address to the end of its extent, or of its hole.
    struct Piece {
        std::optional<uint64_t> address;
        uint64_t length;
    };

    Piece find(uint64_t address) const;
    // Returns how many bytes it has dealt with.
    size_t transfer_piece(Direction direction, uint64_t address, std::span<uint8_t> bytes);
    void note_change();
    bool has_pages_in(Interval pages) const;
    // Whether any is still at the address that it was registered at.
    bool has_pages_in_place() const;
    // Those of the pages that are now in this interval go to `to`, or are lost.
    void relocate(Interval pages, std::optional<uint64_t> to);
    bool is_shared() const { return setup_.mappings.empty(); }

    PinTable& table_;
    const Setup setup_;
    std::atomic<bool> explained_ = false;

    // The table's lock guards the rest.
    bool is_changed_ = false;
    bool has_moved_ = false;
    // By the address at registration. Filled in at the first change.
    std::map<uint64_t, Extent> extents_;
    Interval bounds_;  // of where its pages are, or were last
    unsigned changes_under_way_ = 0;
    bool is_watched_ = false;
    uint64_t serial_ = 0;
};

}  // namespace uroce::dma
