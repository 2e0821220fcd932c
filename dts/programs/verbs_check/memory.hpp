// Each kind of memory that a program may register.
#pragma once

#include <alloca.h>
#include <fcntl.h>
#include <sys/mman.h>

#include <cstdlib>

#include "base/fd.hpp"
#include "options.hpp"

namespace verbs_check {

using MemoryUser = std::function<void(uint8_t*)>;

inline void with_mapping(int fd, int flags, size_t size, const MemoryUser& use) {
    if (fd >= 0) uroce::check(ftruncate(fd, static_cast<off_t>(size)), "size the file");
    void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, fd, 0);
    if (address == MAP_FAILED) uroce::check(-1, "map memory");
    use(static_cast<uint8_t*>(address));
    munmap(address, size);
}

// The file keeps its name while it is in use, as most do.
inline void with_file(std::string_view folder, int flags, size_t size, const MemoryUser& use) {
    std::string path = fmt::format("{}/verbs-check-XXXXXX", folder);
    const uroce::Fd file(uroce::check(mkstemp(path.data()), "create a file"));
    const std::unique_ptr<const char, verbs::Destroy<unlink>> remover(path.c_str());
    with_mapping(file.get(), flags, size, use);
}

// Calls `use` with `size` bytes, aligned for atomics.
inline void with_memory(MemoryKind kind, size_t size, const MemoryUser& use) {
    constexpr size_t kStackLimit = 6 << 20;
    alignas(uint64_t) static uint8_t data[64 << 20];
    const auto limit_to = [&](size_t limit) {
        if (size > limit) fail(ENOMEM, "{} bytes are needed, and this memory has {}", size, limit);
    };
    const char* temporary = std::getenv("TMPDIR");
    if (!temporary) temporary = "/tmp";
    switch (kind) {
    case MemoryKind::heap: return use(std::make_unique_for_overwrite<uint8_t[]>(size).get());
    case MemoryKind::stack: limit_to(kStackLimit); return use(static_cast<uint8_t*>(alloca(size)));
    case MemoryKind::data: limit_to(sizeof data); return use(data);
    case MemoryKind::private_file: return with_file(temporary, MAP_PRIVATE, size, use);
    case MemoryKind::shared_file: return with_file(temporary, MAP_SHARED, size, use);
    case MemoryKind::shm: return with_file("/dev/shm", MAP_SHARED, size, use);
    case MemoryKind::shared: return with_mapping(-1, MAP_SHARED | MAP_ANONYMOUS, size, use);
    case MemoryKind::memfd:
        const uroce::Fd file(uroce::check(memfd_create("verbs-check", 0), "create a memfd"));
        return with_mapping(file.get(), MAP_SHARED, size, use);
    }
}

}  // namespace verbs_check
