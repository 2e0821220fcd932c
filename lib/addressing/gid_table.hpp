// A port's GIDs, with the VLAN and source-MAC tables that they refer to.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "abi/limits.hpp"
#include "addressing/reference_table.hpp"
#include "addressing/settings.hpp"

namespace uroce::addressing {

inline constexpr size_t kMaxVlans = 128;       // besides untagged
inline constexpr size_t kMaxSourceMacs = 128;  // besides the device's own

struct GidEntry {
    uint8_t index = 0;
    wire::Gid address;
    wire::RoceType type{};
    wire::VlanId vlan;
    wire::Mac mac;
    uint32_t interface_index = 0;  // of the kernel interface that it belongs to, if any
    uint8_t vlan_index = 0;
    uint8_t mac_index = 0;
    uint8_t prefix_length = 0;
    std::optional<wire::Gid> gateway;
    bool kernel_answers = false;  // to ARP, neighbour discovery and ping

    wire::NetworkType network() const { return wire::network_type(address, type); }
};

class GidTable {
public:
    // The table for these settings, in which every GID that stays has kept its index.
    GidTable updated(const Settings& settings) const;
    // Whether a program that lists both would see the same.
    bool looks_like(const GidTable& other) const;

    // In the order of their indices, which may have gaps.
    const std::vector<GidEntry>& entries() const { return entries_; }
    // Throws EINVAL past the end, and ENODATA for an empty entry.
    const GidEntry& at(uint32_t index) const;
    // Whatever is unset matches anything; v2 and then the lowest index win. Null if there is none.
    const GidEntry* find(const wire::Gid& address, std::optional<wire::VlanId> vlan,
                         std::optional<wire::RoceType> type = {}) const;

private:
    void insert(GidEntry entry);
    void refer(GidEntry& entry);
    void release(const GidEntry& entry);

    std::vector<GidEntry> entries_;
    ReferenceTable<wire::VlanId, kMaxVlans + 1> vlans_;
    ReferenceTable<wire::Mac, kMaxSourceMacs + 1> macs_;
};

// The entry from which to speak to a peer on that VLAN: of its family, and in its subnet or at
// least its scope if possible. Null if there is none.
const GidEntry* nearest(const std::vector<GidEntry>& entries, const wire::Gid& peer,
                        wire::VlanId vlan, std::optional<wire::RoceType> type = {});

}  // namespace uroce::addressing
