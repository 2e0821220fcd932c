#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <span>

namespace uroce::dma {

enum class Direction : uint8_t { read, write };

class Pin;
class PinTable;

// A program's memory, as the daemon reaches it.
class AddressSpace {
public:
    virtual ~AddressSpace() = default;

    // Moves bytes in order, and returns how many it moved before the first fault. No local piece
    // spans two remote ones.
    virtual size_t transfer(Direction direction, std::span<const iovec> local,
                            std::span<const iovec> remote) = 0;
    // The same for one piece, as a NIC would: whatever the pages' protection has become.
    virtual size_t force(Direction direction, iovec local, iovec remote) {
        return transfer(direction, {&local, 1}, {&remote, 1});
    }
    // Whether a transfer to one aligned word is a single store.
    virtual bool takes_single_stores() const { return true; }
    // Tells a missing page from a missing program.
    virtual bool exists() { return true; }

    // Set if the program can change what these addresses mean.
    PinTable* pins = nullptr;
};

// A DMA address: in a program's memory or, without a space, in the daemon's own.
struct Address {
    AddressSpace* space = nullptr;
    uint64_t value = 0;
    // If set, the value is the address at registration, and this knows where the pages are now.
    Pin* pin = nullptr;

    bool takes_single_stores() const { return !space || space->takes_single_stores(); }
    bool operator==(const Address&) const = default;
};

}  // namespace uroce::dma
