// Chooses the device and GID for an address, as the kernel's routing table does for Linux.
#pragma once

#include <optional>

#include "cm/endpoint.hpp"
#include "cm/host.hpp"
#include "cm/route.hpp"

namespace uroce::cm {

// The one device that a program may use, or all.
using DeviceChoice = std::optional<unsigned>;

inline bool overlap(DeviceChoice a, DeviceChoice b) { return !a || !b || a == b; }

// The GID that is this address.
std::optional<Source> find_local(Host& host, DeviceChoice choice, const Endpoint& local);
// The GID from which to reach this address. A loopback address leads to the first device.
std::optional<Source> find_source(Host& host, DeviceChoice choice, const Endpoint& destination);

// Throws EADDRNOTAVAIL if the source's address is gone, or as Stack::resolve does.
addressing::Path find_path(Host& host, const Route& route, Time now);

}  // namespace uroce::cm
