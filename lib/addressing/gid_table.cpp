#include "addressing/gid_table.hpp"

#include <algorithm>
#include <tuple>

#include "addressing/ip.hpp"
#include "base/error.hpp"

namespace uroce::addressing {
namespace {

using wire::RoceType;

auto identity(const GidEntry& entry) { return std::tie(entry.address, entry.vlan, entry.type); }

// The link-local address comes first, whether or not the settings name it too.
std::vector<Address> ordered_addresses(const Settings& settings) {
    std::vector<Address> addresses{
        {.ip = wire::Gid::link_local(settings.mac), .prefix_length = 64}};
    for (const Address& address : settings.addresses) {
        if (address.ip == addresses.front().ip && !address.vlan.tagged())
            addresses.front() = address;
        else
            addresses.push_back(address);
    }
    return addresses;
}

std::vector<GidEntry> wanted_entries(const Settings& settings) {
    std::vector<GidEntry> entries;
    for (const Address& address : ordered_addresses(settings)) {
        for (const RoceType type : {RoceType::v1, RoceType::v2}) {
            if (std::ranges::count(settings.roce, type) == 0) continue;
            entries.push_back({
                .address = address.ip,
                .type = type,
                .vlan = address.vlan,
                .mac = address.mac.value_or(settings.mac),
                .interface_index =
                    address.interface_index ? address.interface_index : settings.interface_index,
                .prefix_length = address.prefix_length,
                .gateway = address.gateway,
                .kernel_answers = settings.interface_index != 0 && address.interface_index != 0,
            });
        }
    }
    return entries;
}

}  // namespace

GidTable GidTable::updated(const Settings& settings) const {
    const std::vector<GidEntry> wanted = wanted_entries(settings);
    if (wanted.size() > abi::kMaxGids)
        fail(ENOSPC, "the GID table is full: these addresses need {} entries, and it has {}",
             wanted.size(), abi::kMaxGids);

    GidTable table;
    table.vlans_ = vlans_;
    table.macs_ = macs_;
    for (const GidEntry& entry : entries_) table.release(entry);
    // Untagged and the device's MAC always have a place, even while no GID uses that MAC.
    const uint8_t own_mac = *table.macs_.acquire(settings.mac);

    std::vector<GidEntry> added;
    for (GidEntry entry : wanted) {
        table.refer(entry);
        if (const GidEntry* old = find(entry.address, entry.vlan, entry.type)) {
            entry.index = old->index;
            table.entries_.push_back(entry);
        } else {
            added.push_back(entry);
        }
    }
    table.macs_.release(own_mac);
    std::ranges::sort(table.entries_, {}, &GidEntry::index);
    for (const GidEntry& entry : added) table.insert(entry);
    return table;
}

// At the lowest free index.
void GidTable::insert(GidEntry entry) {
    size_t at = 0;
    while (at < entries_.size() && entries_[at].index == at) ++at;
    entry.index = at;
    entries_.insert(entries_.begin() + at, entry);
}

void GidTable::refer(GidEntry& entry) {
    const auto vlan = vlans_.acquire(entry.vlan);
    if (!vlan)
        fail(ENOSPC, "the VLAN table is full: {} VLANs leave no room for {}", kMaxVlans,
             describe(entry.address, entry.vlan));
    const auto mac = macs_.acquire(entry.mac);
    if (!mac)
        fail(ENOSPC, "the source MAC table is full: {} MACs leave no room for {}", kMaxSourceMacs,
             entry.mac.to_string());
    entry.vlan_index = *vlan;
    entry.mac_index = *mac;
}

void GidTable::release(const GidEntry& entry) {
    vlans_.release(entry.vlan_index);
    macs_.release(entry.mac_index);
}

bool GidTable::looks_like(const GidTable& other) const {
    return std::ranges::equal(entries_, other.entries_, [](const GidEntry& a, const GidEntry& b) {
        return identity(a) == identity(b) && a.index == b.index && a.mac == b.mac &&
               a.interface_index == b.interface_index;
    });
}

const GidEntry& GidTable::at(uint32_t index) const {
    if (index >= abi::kMaxGids)
        fail(EINVAL, "GID index {} is past the end of the table, which has {} entries", index,
             abi::kMaxGids);
    const auto entry = std::ranges::lower_bound(entries_, index, {}, &GidEntry::index);
    if (entry == entries_.end() || entry->index != index)
        fail(ENODATA, "GID index {} is an empty entry", index);
    return *entry;
}

const GidEntry* GidTable::find(const wire::Gid& address, std::optional<wire::VlanId> vlan,
                               std::optional<RoceType> type) const {
    const GidEntry* best = nullptr;
    for (const GidEntry& entry : entries_) {
        if (entry.address != address || (vlan && entry.vlan != *vlan) ||
            (type && entry.type != *type))
            continue;
        if (!best || entry.type > best->type) best = &entry;
    }
    return best;
}

const GidEntry* nearest(const std::vector<GidEntry>& entries, const wire::Gid& peer,
                        wire::VlanId vlan, std::optional<RoceType> type) {
    const auto rank = [&](const GidEntry& entry) {
        const bool in_subnet = in_prefix(peer, entry.address, entry.prefix_length);
        return std::tuple(in_subnet ? entry.prefix_length + 1 : 0, !is_loopback(entry.address),
                          entry.address.is_link_local() == peer.is_link_local(), entry.type);
    };
    const GidEntry* best = nullptr;
    for (const GidEntry& entry : entries) {
        if (entry.vlan != vlan || !same_family(entry.address, peer) ||
            (type && entry.type != *type))
            continue;
        if (!best || rank(entry) > rank(*best)) best = &entry;
    }
    return best;
}

}  // namespace uroce::addressing
