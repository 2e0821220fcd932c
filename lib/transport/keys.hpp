// Memory regions and windows, and the checks that stand between a key and a program's memory.
#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>

#include "abi/rings.hpp"
#include "base/slot_table.hpp"
#include "dma/address_space.hpp"

namespace uroce::transport {

// The name of the lowest ibv_access_flags bit that is set.
const char* name_of_access(uint32_t rights);

// Never reused, so a stale one matches nothing.
enum class PdId : uint64_t {};

// What a key lets its holder reach.
struct Grant {
    dma::Address start;
    uint64_t iova = 0;  // the address by which requests name `start`
    uint64_t length = 0;
    uint32_t access = 0;  // ibv_access_flags
    uint32_t key = 0;
    // Whether a small message for this memory may travel in its CQE, as with mlx5's scatter to CQE.
    bool scatters_to_cqe = true;
};

enum class KeyKind : uint8_t { region = 0, window_1 = IBV_MW_TYPE_1, window_2 = IBV_MW_TYPE_2 };

class Key {
public:
    Key(KeyKind kind, PdId pd, const Grant& grant)
        : number(grant.key >> 8), kind_(kind), pd_(pd), grant_(grant) {}
    ~Key() { unbind(); }

    // Stops windows from binding to this region, or fails because one is bound.
    bool close() {
        int none = 0;
        return windows_.compare_exchange_strong(none, kClosed);
    }

    bool scatters_to_cqe() const { return grant_.scatters_to_cqe; }
    // For a region, whose grant never changes.
    const Grant& grant() const { return grant_; }
    bool is_window() const { return kind_ != KeyKind::region; }

    const uint32_t number;

private:
    friend class KeyTable;
    static constexpr int kClosed = -1;

    bool add_window();
    void unbind();

    const KeyKind kind_;
    const PdId pd_;
    Grant grant_;
    std::atomic<int> windows_ = 0;

    // A region never changes. Any engine may bind or invalidate a window, so that is locked.
    std::mutex lock_;
    Key* region_ = nullptr;
    uint32_t qpn_ = 0;
};

// On whose behalf a key is used.
struct Accessor {
    PdId pd{};
    uint32_t qpn = 0;
};

enum class Denial : uint8_t { none, unknown_key, other_pd, other_qp, no_right, out_of_range };

struct Translation {
    Denial denial = Denial::none;
    dma::Address address;
    Key* key = nullptr;
    bool on_demand = false;

    explicit operator bool() const { return denial == Denial::none; }
};

class KeyTable : public SlotTable<Key> {
public:
    KeyTable() : SlotTable(abi::kMaxKeys, "memory regions and windows") {}

    // `right` is the ibv_access_flags that are needed, or 0 for a local read.
    Translation translate(const Accessor& who, uint32_t key, uint64_t address, uint64_t length,
                          uint32_t right) const {
        Key* entry = find(key >> 8);
        if (!entry) return {Denial::unknown_key};
        if (entry->pd_ != who.pd) return {Denial::other_pd};
        if (entry->kind_ == KeyKind::region) return reach(*entry, key, address, length, right);
        return reach_through_window(*entry, who, key, address, length, right);
    }

    bool bind(const Accessor& who, const abi::SendWqe::Bind& request, uint32_t new_key) const;
    bool invalidate(const Accessor& who, uint32_t key) const;

    // Each ends a sentence about the request that failed, and tells nothing of another PD's keys.
    std::string why_denied(const Accessor& who, uint32_t key, uint64_t address, uint64_t length,
                           uint32_t right) const;
    std::string why_not_bound(const Accessor& who, const abi::SendWqe::Bind& request) const;
    std::string why_not_invalidated(const Accessor& who, uint32_t key) const;

private:
    // What a region needs for a window with these rights.
    static uint32_t rights_to_bind(uint32_t window_access);
    static Translation reach(Key& entry, uint32_t key, uint64_t address, uint64_t length,
                             uint32_t right) {
        const Grant& grant = entry.grant_;
        const uint64_t offset = address - grant.iova;
        if (grant.key != key) return {Denial::unknown_key};
        if ((grant.access & right) != right) return {Denial::no_right};
        if (address < grant.iova || offset > grant.length || length > grant.length - offset)
            return {Denial::out_of_range};
        return {.address = {grant.start.space, grant.start.value + offset, grant.start.pin},
                .key = &entry,
                .on_demand = (grant.access & IBV_ACCESS_ON_DEMAND) != 0};
    }
    static Translation reach_through_window(Key& window, const Accessor& who, uint32_t key,
                                            uint64_t address, uint64_t length, uint32_t right);
};

}  // namespace uroce::transport
