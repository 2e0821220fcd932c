// Which addresses a post may read by itself, to put a small payload into its work request.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>

namespace uroce::verbs {

// A cache: a region that it lacks is left to the worker. It changes under the ProcessLock, and
// only a program with one thread reads it.
class ReadableRegions {
public:
    void add(uint32_t key, uint64_t iova, uint64_t length, const void* address) {
        entries_[index(key)] = {key, iova, length, static_cast<const uint8_t*>(address)};
    }
    void remove(uint32_t key) {
        if (Entry& entry = entries_[index(key)]; entry.key == key) entry = {};
    }

    // Null unless the SGE lies within a known region.
    const uint8_t* find(const ibv_sge& sge) const {
        const auto& [key, iova, length, address] = entries_[index(sge.lkey)];
        const uint64_t offset = sge.addr - iova;
        const bool is_within = key == sge.lkey && offset <= length && sge.length <= length - offset;
        return is_within ? address + offset : nullptr;
    }

private:
    struct Entry {
        uint32_t key;
        uint64_t iova;
        uint64_t length;
        const uint8_t* address;
    };
    static constexpr size_t kEntries = 1024;
    static size_t index(uint32_t key) { return (key >> 8) % kEntries; }

    std::array<Entry, kEntries> entries_{};
};

}  // namespace uroce::verbs
