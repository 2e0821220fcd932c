// glibc's allocator makes its system calls itself, so its two ways of returning memory are followed
// here, as unmapping.cpp follows the rest. Other allocators call munmap and madvise.
#include <gnu/libc-version.h>
#include <valgrind/valgrind.h>

#include "base/pages.hpp"
#include "shim/interpose.hpp"
#include "verbs/change.hpp"
#include "verbs/registrations.hpp"
#include "verbs/wrappers.hpp"

extern "C" void* __curbrk;

namespace uroce::verbs {
namespace {

// The one after this library. The program may have another, or preload one, which comes before.
bool allocator_is_glibc = false;
bool has_earlier_allocator = false;

// Empty unless the block is a mapping of its own.
Interval own_mapping(const void* block) {
    constexpr size_t kIsMapped = 2, kFlags = 7;
    const auto* header = static_cast<const size_t*>(block) - 2;
    if (!(header[1] & kIsMapped)) return {};
    return {number(header) - header[0], number(header) + (header[1] & ~kFlags)};
}

class HeapWatch {
public:
    HeapWatch() = default;
    HeapWatch(const HeapWatch&) = delete;
    ~HeapWatch() {
        if (const uint64_t end = heap_end(); end < end_) report({end, end_});
    }

private:
    static uint64_t heap_end() {
        return page_end(number(__atomic_load_n(&__curbrk, __ATOMIC_RELAXED)));
    }
    // Another thread may have grown the heap again, and registered the new part.
    [[gnu::noinline]] static void report(Interval trimmed) {
        Change change(trimmed);
        change.keep(std::max(heap_end(), trimmed.from) - trimmed.from, trimmed.from);
    }

    uint64_t end_ = heap_end();
};

bool follows_allocator(const void* block) {
    return block && allocator_is_glibc && Registrations::may_exist();
}

}  // namespace

UROCE_INTERPOSE(void, free, (void* block)) {
    if (!follows_allocator(block)) return next_free(block);
    if (const Interval mapping = own_mapping(block); !mapping.empty()) {
        Change change(mapping);
        change.lose_all();
        return next_free(block);
    }
    const HeapWatch watch;
    next_free(block);
}

UROCE_INTERPOSE(void*, realloc, (void* block, size_t size)) {
    if (!follows_allocator(block)) return next_realloc(block, size);
    const Interval before = own_mapping(block);
    if (before.empty()) {
        const HeapWatch watch;
        return next_realloc(block, size);
    }
    const uint64_t offset = number(block) - before.from;
    Change change(before);
    void* result = next_realloc(block, size);
    if (!result && size != 0) return result;
    const Interval after = result ? own_mapping(result) : Interval();
    number(result) - after.from == offset ? change.keep(after.size(), after.from)
                                          : change.lose_all();
    return result;
}

UROCE_INTERPOSE(int, malloc_trim, (size_t pad)) {
    const HeapWatch watch;
    return next_malloc_trim(pad);
}

UROCE_INTERPOSE_UNSEEN(int, brk, (void* end)) {
    const HeapWatch watch;
    return next_brk(end);
}

UROCE_INTERPOSE_UNSEEN(void*, sbrk, (intptr_t increment)) {
    const HeapWatch watch;
    return next_sbrk(increment);
}

bool wrappers_may_allocate() { return allocator_is_glibc && !has_earlier_allocator; }

// With -z initfirst, this runs even before a sanitizer starts.
[[gnu::constructor(101)]] static void find_allocator() {
    next_realloc.find(), next_brk.find(), next_sbrk.find();
    const void* glibc = shim::library_of(::gnu_get_libc_version());
    // Valgrind replaces the allocator inside the C library.
    allocator_is_glibc = shim::library_of(next_free.find()) == glibc && !RUNNING_ON_VALGRIND;
    has_earlier_allocator = shim::library_of(::calloc) != glibc;
}

}  // namespace uroce::verbs
