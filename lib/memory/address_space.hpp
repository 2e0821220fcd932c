#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <span>

namespace uroce::memory {

enum class Direction : uint8_t { read, write };

// A program's memory, as the daemon reaches it.
class AddressSpace {
public:
    virtual ~AddressSpace() = default;

    // Moves bytes in order, and returns how many it moved before the first fault. No local piece
    // spans two remote ones.
    virtual size_t transfer(Direction direction, std::span<const iovec> local,
                            std::span<const iovec> remote) = 0;
};

// Where bytes are: in a program's memory or, without a space, in the daemon's own.
struct Place {
    AddressSpace* space = nullptr;
    uint64_t address = 0;
};

}  // namespace uroce::memory
