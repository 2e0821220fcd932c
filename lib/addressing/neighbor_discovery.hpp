// IPv6 neighbour solicitations and advertisements (RFC 4861).
#pragma once

#include <optional>

#include "addressing/datagram.hpp"
#include "addressing/neighbors.hpp"

namespace uroce::addressing {

// To the target's solicited-node group unless a MAC is given.
void send_solicitation(const Link& link, const GidEntry& from, const wire::Gid& target,
                       std::optional<wire::Mac> mac);
// Unsolicited, to all nodes.
void send_advertisement(const Link& link, const GidEntry& own);
// Returns whether the datagram was neighbour discovery for this device.
bool receive_discovery(const Link& link, Neighbors& neighbors, const Datagram& datagram, Time now);

}  // namespace uroce::addressing
