// Which addresses a post may read by itself, to put a small payload into its work request.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <atomic>
#include <cstdint>

namespace uroce::verbs {

// A cache: a region that it lacks is left to the worker. Readers take no lock.
class ReadableRegions {
public:
    // With the ProcessLock.
    void add(uint32_t key, uint64_t iova, uint64_t length, const void* address) {
        Entry& entry = entries_[index(key)];
        entry.key = 0;
        entry.iova = iova;
        entry.length = length;
        entry.address = static_cast<const uint8_t*>(address);
        entry.key = key;
    }
    void remove(uint32_t key) { entries_[index(key)].key.compare_exchange_strong(key, 0); }

    // Null unless the SGE lies within a known region.
    const uint8_t* find(const ibv_sge& sge) const {
        const Entry& entry = entries_[index(sge.lkey)];
        if (entry.key != sge.lkey || sge.lkey == 0) return nullptr;
        const uint64_t offset = sge.addr - entry.iova;
        const uint64_t length = entry.length;
        const uint8_t* address = entry.address;
        if (entry.key != sge.lkey || offset > length || sge.length > length - offset)
            return nullptr;
        return address + offset;
    }

private:
    struct Entry {
        std::atomic<uint32_t> key;
        std::atomic<uint64_t> iova;
        std::atomic<uint64_t> length;
        std::atomic<const uint8_t*> address;
    };
    static constexpr size_t kEntries = 1024;
    static size_t index(uint32_t key) { return (key >> 8) % kEntries; }

    std::array<Entry, kEntries> entries_{};
};

}  // namespace uroce::verbs
