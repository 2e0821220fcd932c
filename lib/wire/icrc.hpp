#pragma once

#include <cstdint>

#include "wire/packet.hpp"

namespace uroce::wire {

// The ICRC that belongs in the last four bytes of `datagram`.
uint32_t compute_icrc(Bytes datagram, NetworkType network);

inline uint32_t received_icrc(const Packet& packet) {
    return le32toh(load_raw<uint32_t>(packet.datagram.last(kIcrcSize).data()));
}

inline bool icrc_is_valid(const Packet& packet) {
    return compute_icrc(packet.datagram, packet.envelope.network) == received_icrc(packet);
}

}  // namespace uroce::wire
