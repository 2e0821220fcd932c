#pragma once

#include <cstdint>

#include "base/fd.hpp"

namespace uroce::verbs {

// What lies behind a range of this process's memory.
struct BackingFile {
    // The range starts in a shared file. If that is truncated, touching the range raises SIGBUS.
    bool exists = false;
    // Set if all of the range is in that file, and it can be found. It has O_PATH, because closing
    // any other descriptor would release the program's locks on the file.
    Fd path;
    uint64_t offset = 0;
};

// The range's pages must be present.
BackingFile find_backing_file(uint64_t address, uint64_t length);

}  // namespace uroce::verbs
