#pragma once

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>
#include <string_view>

#include "base/error.hpp"

namespace uroce {

// Finds objects by a 24-bit number, which T holds as `number`. The control plane alone changes the
// table; workers read it without a lock. An erased object must outlive their current bursts.
template <class T>
class SlotTable {
public:
    // The capacity is a power of two. Slots take memory only once they are used.
    SlotTable(uint32_t capacity, std::string_view plural)
        : slots_(static_cast<Slot*>(std::calloc(capacity, sizeof(Slot)))),
          capacity_(capacity),
          plural_(plural) {
        if (!slots_) throw std::bad_alloc();
    }

    // Numbers go round the whole 24 bits, so that a stale one finds nothing for a long time.
    uint32_t next_number() {
        if (size_ == capacity_) fail(ENOMEM, "the device already has {} {}", size_, plural_);
        do {
            last_ = last_ + 1 < kEnd ? last_ + 1 : kFirst;
        } while (at_index(last_));
        return last_;
    }

    // Also replaces the object that has this number.
    void insert(T& object) { size_ += !slot(object.number).exchange(&object); }
    void erase(uint32_t number) { size_ -= !!slot(number).exchange(nullptr); }

    T* at_index(uint32_t index) const { return slot(index).load(std::memory_order_acquire); }
    T* find(uint32_t number) const {
        T* object = at_index(number);
        return object && object->number == number ? object : nullptr;
    }

private:
    using Slot = std::atomic<T*>;
    struct Free {
        void operator()(Slot* slots) const { std::free(slots); }
    };
    // The lowest and the highest QP numbers have special meanings.
    static constexpr uint32_t kFirst = 17;
    static constexpr uint32_t kEnd = 0xffffff;

    Slot& slot(uint32_t number) const { return slots_[number & (capacity_ - 1)]; }

    std::unique_ptr<Slot[], Free> slots_;
    uint32_t capacity_;
    std::string_view plural_;
    uint32_t size_ = 0;
    uint32_t last_ = kFirst - 1;
};

}  // namespace uroce
