#pragma once

#include "base/mapping.hpp"

namespace uroce::verbs {

// Maps a file that the daemon shares. These are large and mostly unused. After mlockall(MCL_FUTURE)
// a plain mmap would count all of one against the program's limit of locked memory.
inline Mapping map_daemon_memory(int fd, size_t size) {
    Mapping mapping(fd, 1);
    ::munlock(mapping.data(), 1);
    mapping.grow(size);
    return mapping;
}

}  // namespace uroce::verbs
