#pragma once

#include "addressing/path.hpp"

namespace uroce::objects {

// Thrown, before anything has changed, while the MAC of a path's next hop is unknown. The caller
// tries again once ARP or neighbor discovery has found it.
struct Unresolved {
    addressing::Path path;
};

}  // namespace uroce::objects
