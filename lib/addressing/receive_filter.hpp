// Which RoCE frames are for this device. Immutable, so any number of workers can share one.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "addressing/gid_table.hpp"
#include "wire/packet.hpp"

namespace uroce::addressing {

enum class Verdict : uint8_t { accepted, other_mac, other_vlan, unknown_gid, other_roce_type };

struct Match {
    Verdict verdict = Verdict::accepted;
    uint8_t gid_index = 0;  // where the frame arrived; for multicast, a GID to reply from

    explicit operator bool() const { return verdict == Verdict::accepted; }
};

class ReceiveFilter {
public:
    explicit ReceiveFilter(const GidTable& table);

    // Every multicast group passes: whether a QP is attached to it is for the caller to say.
    Match match(const wire::Envelope& envelope) const noexcept {
        const wire::Ethernet& ethernet = envelope.ethernet;
        for (size_t at = bucket(envelope.destination, ethernet.vlan);; at = (at + 1) % kSlots) {
            const Slot& slot = slots_[at];
            if (!slot.used) return match_rest(envelope);
            if (slot.address == envelope.destination && slot.vlan == ethernet.vlan &&
                slot.network == envelope.network &&
                slot.mac.to_integer() == ethernet.destination.to_integer())
                return {Verdict::accepted, slot.index};
        }
    }

private:
    static constexpr unsigned kSlotBits = 10;
    static constexpr size_t kSlots = 1U << kSlotBits;
    static_assert(kSlots > abi::kMaxGids, "a search ends at an unused slot");

    struct alignas(32) Slot {
        wire::Gid address;
        wire::Mac mac;
        wire::VlanId vlan;
        wire::NetworkType network{};
        uint8_t index = 0;
        bool used = false;
    };

    static size_t bucket(const wire::Gid& address, wire::VlanId vlan) {
        const uint64_t key = wire::load64(&address.bytes[0]) ^ wire::load64(&address.bytes[8]) ^
                             uint64_t { vlan.value() } << 32;
        return key * 0x9e3779b97f4a7c15 >> (64 - kSlotBits);
    }
    Match match_rest(const wire::Envelope& envelope) const noexcept;
    Match match_multicast(const wire::Envelope& envelope) const noexcept;

    std::array<Slot, kSlots> slots_{};
    std::vector<GidEntry> entries_;
};

}  // namespace uroce::addressing
