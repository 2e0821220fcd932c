// Mapping and moving pages. Every failure throws.
#pragma once

#include <sys/mman.h>

#include <cstdint>

#include "base/error.hpp"
#include "base/fd.hpp"

namespace pages {

inline constexpr size_t kPage = 4096;
inline constexpr int kReadWrite = PROT_READ | PROT_WRITE;
inline constexpr int kPrivate = MAP_PRIVATE | MAP_ANONYMOUS;

inline uint8_t* mapped(void* result) {
    uroce::check(result == MAP_FAILED ? -1 : 0, "map memory");
    return static_cast<uint8_t*>(result);
}

inline uint8_t* map(size_t size, int flags = kPrivate, int file = -1, void* at = nullptr) {
    return mapped(::mmap(at, size, kReadWrite, flags, file, 0));
}

inline uint8_t* map_over(void* at, size_t size) { return map(size, kPrivate | MAP_FIXED, -1, at); }

inline void unmap(void* at, size_t size) { uroce::check(::munmap(at, size), "unmap memory"); }

inline void protect(void* at, size_t size, int rights) {
    uroce::check(::mprotect(at, size, rights), "protect memory");
}

// Returns the new address, which always differs from the old.
inline uint8_t* move_away(void* from, size_t size, size_t new_size = 0) {
    if (new_size == 0) new_size = size;
    return mapped(::mremap(from, size, new_size, MREMAP_MAYMOVE | MREMAP_FIXED, map(new_size)));
}

inline uint8_t* page_after(void* address) {
    return reinterpret_cast<uint8_t*>((reinterpret_cast<uintptr_t>(address) | (kPage - 1)) + 1);
}

inline uroce::Fd memory_file(size_t size) {
    uroce::Fd file(uroce::check(::memfd_create("test", 0), "make a file"));
    uroce::check(::ftruncate(file.get(), static_cast<off_t>(size)), "size a file");
    return file;
}

}  // namespace pages
