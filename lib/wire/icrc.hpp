#pragma once

#include <cstdint>

#include "wire/packet.hpp"

namespace uroce::wire {

// The ICRC that belongs in the last four bytes of `datagram`.
uint32_t compute_icrc(Bytes datagram, NetworkType network);

// Soft-RoCE gets the ICRC of a FLUSH wrong: having no payload offset for that opcode, it goes over
// the BTH, FETH and RETH a second time. For any other packet this returns `icrc` as it is.
uint32_t as_in_soft_roce(uint32_t icrc, Bytes datagram, NetworkType network);

inline uint32_t received_icrc(const Packet& packet) {
    return le32toh(load_raw<uint32_t>(packet.datagram.last(kIcrcSize).data()));
}

inline bool icrc_is_valid(const Packet& packet) {
    const NetworkType network = packet.envelope.network;
    const uint32_t icrc = compute_icrc(packet.datagram, network);
    return icrc == received_icrc(packet) ||
           as_in_soft_roce(icrc, packet.datagram, network) == received_icrc(packet);
}

}  // namespace uroce::wire
