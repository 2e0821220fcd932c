// The C library's ways to take memory away. See Registry.
#include <malloc.h>
#include <sys/mman.h>

#include <cstdarg>

#include "shim/interpose.hpp"
#include "verbs/registry.hpp"

extern "C" void __libc_free(void*);
extern "C" void __real_free(void*);
extern "C" void* __curbrk;

namespace uroce::verbs {
namespace {

uintptr_t number(const void* address) { return reinterpret_cast<uintptr_t>(address); }

uintptr_t page_end(uintptr_t address) {
    const uintptr_t page_size = ::getpagesize();
    return (address + page_size - 1) & -page_size;
}

void forget_pages(const void* start, size_t length) {
    if (Registry::is_watching() && page_end(number(start)) == number(start))
        Registry::get().forget(number(start), page_end(number(start) + length));
}

// glibc's allocator makes its system calls itself, so its two ways of returning memory are
// recognised here. Other allocators call munmap.
class HeapWatch {
public:
    HeapWatch(void* block, bool is_glibc) : start_(number(block)) {
        constexpr size_t kHasOwnMapping = 2;
        if (is_glibc && (static_cast<const size_t*>(block)[-1] & kHasOwnMapping))
            mapped_size_ = ::malloc_usable_size(block);
    }
    HeapWatch(const HeapWatch&) = delete;
    ~HeapWatch() {
        if (const uintptr_t now = heap_end(); now < heap_end_)
            Registry::get().forget(page_end(now), page_end(heap_end_));
    }

    bool has_own_mapping() const { return mapped_size_ > 0; }
    void forget_past(size_t kept) const {
        if (has_own_mapping()) Registry::get().forget(start_ + kept, start_ + mapped_size_);
    }

private:
    static uintptr_t heap_end() { return number(__atomic_load_n(&__curbrk, __ATOMIC_RELAXED)); }

    uintptr_t start_;
    size_t mapped_size_ = 0;
    uintptr_t heap_end_ = heap_end();
};

}  // namespace

UROCE_INTERPOSE(void, free, (void* block)) {
    if (!block) return;
    if (!Registry::is_watching()) return next_free(block);
    const HeapWatch watch(block, next_free.find() == __libc_free);
    watch.forget_past(0);
    next_free(block);
}

UROCE_INTERPOSE(void*, realloc, (void* block, size_t size)) {
    if (!block || !Registry::is_watching()) return next_realloc(block, size);
    const HeapWatch watch(block, next_free.find() == __libc_free);
    void* result = next_realloc(block, size);
    if (result || size == 0) watch.forget_past(result == block ? ::malloc_usable_size(result) : 0);
    return result;
}

UROCE_INTERPOSE(int, munmap, (void* start, size_t length)) {
    forget_pages(start, length);
    return next_munmap(start, length);
}

UROCE_INTERPOSE(void*, mmap, (void* at, size_t size, int rights, int flags, int fd, off_t offset)) {
    if (flags & MAP_FIXED) forget_pages(at, size);
    return next_mmap(at, size, rights, flags, fd, offset);
}

UROCE_INTERPOSE(void*, mmap64,
                (void* at, size_t size, int rights, int flags, int fd, off_t offset)) {
    return our_mmap(at, size, rights, flags, fd, offset);
}

UROCE_INTERPOSE(void*, mremap, (void* start, size_t old_size, size_t size, int flags, ...)) {
    va_list rest;
    va_start(rest, flags);
    void* target = flags & (MREMAP_FIXED | MREMAP_DONTUNMAP) ? va_arg(rest, void*) : nullptr;
    va_end(rest);
    if (flags & MREMAP_FIXED) forget_pages(target, size);
    void* result = next_mremap(start, old_size, size, flags, target);
    const size_t kept = result == start ? page_end(size) : 0;
    if (result != MAP_FAILED && kept < old_size)
        forget_pages(static_cast<char*>(start) + kept, old_size - kept);
    return result;
}

UROCE_INTERPOSE(int, shmdt, (const void* start)) {
    const int result = next_shmdt(start);
    if (result == 0 && Registry::is_watching()) Registry::get().forget_detached(number(start));
    return result;
}

// The linker sends this library's own calls here. They come with its locks held, which the
// registry may need.
extern "C" [[gnu::visibility("hidden")]] void __wrap_free(void* block) {
    Registry::unwatched([&] { __real_free(block); });
}

// dlsym frees its last error, so the allocator's functions cannot call it once there may be one.
// With -z initfirst, this runs even before a sanitizer starts.
[[gnu::constructor(101)]] static void find_allocator() {
    next_free.find();
    next_realloc.find();
}

}  // namespace uroce::verbs
