// Finds the processes that descend from an `uroce run`, however they have detached themselves.
//
// A program that becomes a daemon loses its parent, its session and its descriptors, and may
// overwrite its environment or hide it by changing its user. It keeps its resource limits, and
// anybody may read those. So `uroce run` leaves a mark in RLIMIT_LOCKS, which Linux does not
// enforce.
#pragma once

#include <cstdint>

#include "base/fd.hpp"

namespace uroce::server {

// Stays the same if another daemon takes the socket over.
uint64_t mark_of(const Fd& listener);

// A pidfd for one live process that has this mark, or none.
Fd find_descendant(uint64_t mark);

}  // namespace uroce::server
