// The address resolution protocol (RFC 826, RFC 5227).
#pragma once

#include <optional>

#include "addressing/link.hpp"
#include "addressing/neighbors.hpp"

namespace uroce::addressing {

// Broadcast unless a MAC is given. A request for the sender's own address announces it.
void send_arp_request(const Link& link, const GidEntry& from, const wire::Gid& target,
                      std::optional<wire::Mac> mac);
// Returns whether the message was for this device.
bool receive_arp(const Link& link, Neighbors& neighbors, const wire::Ethernet& ethernet,
                 wire::Bytes message, Time now);

}  // namespace uroce::addressing
