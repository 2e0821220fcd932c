#include "addressing/receive_filter.hpp"

#include <algorithm>

#include "addressing/ip.hpp"

namespace uroce::addressing {

using wire::RoceType;

ReceiveFilter::ReceiveFilter(const GidTable& table) : entries_(table.entries()) {
    for (const GidEntry& entry : entries_) {
        size_t at = bucket(entry.address, entry.vlan);
        while (slots_[at].used) at = (at + 1) % kSlots;
        slots_[at] = {entry.address, entry.mac, entry.vlan, entry.network(), entry.index, true};
    }
}

// Multicast, or the reason for a drop.
Match ReceiveFilter::match_rest(const wire::Envelope& envelope) const noexcept {
    const wire::Ethernet& ethernet = envelope.ethernet;
    const bool multicast = envelope.destination.is_multicast();
    const bool our_mac =
        multicast ? ethernet.destination == group_mac(envelope.destination)
                  : std::ranges::count(entries_, ethernet.destination, &GidEntry::mac) > 0;
    if (!our_mac) return {Verdict::other_mac};
    if (!std::ranges::contains(entries_, ethernet.vlan, &GidEntry::vlan))
        return {Verdict::other_vlan};
    if (multicast) return match_multicast(envelope);

    Verdict verdict = Verdict::unknown_gid;
    for (const GidEntry& entry : entries_) {
        if (entry.address != envelope.destination) continue;
        if (entry.vlan == ethernet.vlan)
            return {entry.mac == ethernet.destination ? Verdict::other_roce_type
                                                      : Verdict::other_mac};
        verdict = Verdict::other_vlan;
    }
    return {verdict};
}

Match ReceiveFilter::match_multicast(const wire::Envelope& envelope) const noexcept {
    const wire::VlanId vlan = envelope.ethernet.vlan;
    const RoceType type = envelope.network == wire::NetworkType::grh ? RoceType::v1 : RoceType::v2;
    const GidEntry* entry = nearest(entries_, envelope.source, vlan, type);
    if (entry && entry->network() == envelope.network) return {Verdict::accepted, entry->index};
    return {nearest(entries_, envelope.source, vlan) ? Verdict::other_roce_type
                                                     : Verdict::unknown_gid};
}

}  // namespace uroce::addressing
