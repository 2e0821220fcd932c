#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include "base/interval_set.hpp"

namespace uroce {

inline uint64_t page_start(uint64_t address) { return address & -uint64_t(::getpagesize()); }
inline uint64_t page_end(uint64_t address) { return page_start(address + ::getpagesize() - 1); }

// The whole pages that hold these bytes.
inline Interval pages_of(uint64_t address, uint64_t length) {
    return {page_start(address), page_end(address + length)};
}

// Registering memory needs that. With no pages, the kernel checks only the advice.
inline bool kernel_populates_pages() { return ::madvise(nullptr, 0, MADV_POPULATE_READ) == 0; }

}  // namespace uroce
