// A port's VLAN or source-MAC table: each value once, for as long as a GID refers to it.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

namespace uroce::addressing {

template <class Value, size_t Capacity>
class ReferenceTable {
public:
    // Returns the value's index, or nothing if the table is full.
    std::optional<uint8_t> acquire(const Value& value) {
        auto slot = std::ranges::find_if(
            slots_, [&](const Slot& s) { return s.references > 0 && s.value == value; });
        if (slot == slots_.end()) slot = std::ranges::find(slots_, 0U, &Slot::references);
        if (slot == slots_.end()) return std::nullopt;
        *slot = {value, slot->references + 1};
        return slot - slots_.begin();
    }
    void release(uint8_t index) { --slots_[index].references; }

private:
    static_assert(Capacity <= 256);

    struct Slot {
        Value value;
        unsigned references = 0;
    };
    std::array<Slot, Capacity> slots_{};
};

}  // namespace uroce::addressing
