// What lies behind a range of this process's memory.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "abi/commands.hpp"
#include "base/fd.hpp"
#include "base/interval_set.hpp"
#include "shim/open_file.hpp"

namespace uroce::verbs {

// Whether a NIC would pin pages for this region.
inline bool is_pinned(const abi::RegisterRegion& region) {
    return !region.device_memory && !(region.access & IBV_ACCESS_ON_DEMAND) && region.length != 0;
}

// As pinning does, this fails unless every page is there with the rights that are needed.
bool fault_in(uint64_t address, uint64_t length, bool writable);

// A second mapping of shared pages. The program doesn't know of it, so it pins them: nothing that
// the program does to its own mapping affects the NIC.
class Alias {
public:
    // Stays empty if the kernel refuses, as for huge pages, or if there are too many.
    explicit Alias(Interval pages);
    Alias(Alias&& other) noexcept
        : pages_(std::exchange(other.pages_, {})), original_(other.original_) {}
    ~Alias();

    explicit operator bool() const { return !pages_.empty(); }
    uint64_t start() const { return pages_.from; }
    Interval original() const { return original_; }

private:
    Interval pages_;
    Interval original_;
};
using Aliases = std::vector<Alias>;

struct SharedPages {
    Aliases aliases;
    // Set if it holds the whole region, and can be found. It has O_PATH, because closing any other
    // descriptor would release the program's locks on the file.
    Fd file;
};

Fd open_maps();

// Asks the kernel about the process's mappings.
class MemoryMap {
public:
    // `spare` is from an earlier open_maps, or empty. It saves opening the file again, and serves
    // once the program can open no more files, or has left /proc behind.
    explicit MemoryMap(shim::OpenFile spare) : spare_(spare) {}

    // Fills in what the region says of its mappings.
    SharedPages examine(abi::RegisterRegion& region) const;

    // These two neither allocate nor change errno.

    // Empty if nothing is mapped there.
    Interval mapping_at(uint64_t address) const;
    // Whether the pages are several mappings with no gap between them. `alike` also wants them
    // private, and such that the kernel could have joined them.
    bool is_split(Interval pages, bool alike) const;

private:
    shim::OpenFile spare_;
};

}  // namespace uroce::verbs
