#pragma once

#include "base/fd.hpp"
#include "dma/address_space.hpp"

namespace uroce::dma {

// Part of a program's memory that is a shared file, mapped here too, so that reaching it takes no
// system call. It goes by the program's addresses.
class MappedFile final : public AddressSpace {
public:
    struct Range {
        uint64_t address;
        uint64_t length;
        uint64_t offset;  // in the file
        bool writable;
    };

    // Opens `path`, an O_PATH descriptor, with the daemon's rights. Throws if the file is not in
    // memory, or if too many are mapped already.
    MappedFile(const Fd& path, const Range& range);
    MappedFile(const MappedFile&) = delete;
    ~MappedFile() override;

    // Fails, rather than crashes, on a part that has been truncated.
    size_t transfer(Direction direction, std::span<const iovec> local,
                    std::span<const iovec> remote) override;

private:
    void* mapping_;
    size_t size_;
    uint64_t distance_;  // from the program's addresses to ours
};

}  // namespace uroce::dma
