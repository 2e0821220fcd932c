// Which switch port each MAC was last seen on, per VLAN. Any worker may read and write at any time.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>

#include "wire/address.hpp"

namespace uroce::fabric {

// An entry is one word: MAC, VLAN and port. A race or a crowded bucket can only lose an entry,
// and then frames are flooded until the station sends again.
class StationTable {
public:
    static constexpr unsigned kPorts = 16;

    std::optional<unsigned> find(wire::Mac mac, wire::VlanId vlan) const {
        const uint64_t key = key_of(mac, vlan);
        for (const auto& slot : buckets_[bucket_of(key)].slots) {
            const uint64_t entry = slot.load(std::memory_order_relaxed);
            if (entry / kPorts == key) return entry % kPorts;
        }
        return std::nullopt;
    }

    // Writes only on a change, so that the workers share the cache line.
    void learn(wire::Mac mac, wire::VlanId vlan, unsigned port) {
        const uint64_t key = key_of(mac, vlan);
        const uint64_t learnt = key * kPorts + port;
        auto& slots = buckets_[bucket_of(key)].slots;
        for (auto& slot : slots) {
            const uint64_t entry = slot.load(std::memory_order_relaxed);
            if (entry == learnt) return;
            if (entry == 0 || entry / kPorts == key)
                return slot.store(learnt, std::memory_order_relaxed);
        }
        const unsigned victim = evictions_.fetch_add(1, std::memory_order_relaxed) % slots.size();
        slots[victim].store(learnt, std::memory_order_relaxed);
    }

private:
    static constexpr unsigned kBucketBits = 11;

    struct alignas(64) Bucket {
        std::array<std::atomic<uint64_t>, 8> slots{};
    };

    // Never 0, because untagged becomes 0xfff.
    static uint64_t key_of(wire::Mac mac, wire::VlanId vlan) {
        return mac.to_integer() << 12 | (vlan.value() & 0xfff);
    }
    static size_t bucket_of(uint64_t key) {
        return (key * 0x9e3779b97f4a7c15) >> (64 - kBucketBits);
    }

    std::array<Bucket, 1U << kBucketBits> buckets_{};
    std::atomic<unsigned> evictions_{0};
};

}  // namespace uroce::fabric
