#pragma once

#include "addressing/datagram.hpp"

namespace uroce::addressing {

// Answers an echo request. Returns whether it was one for this device.
bool receive_ping(const Link& link, const Datagram& datagram);

}  // namespace uroce::addressing
