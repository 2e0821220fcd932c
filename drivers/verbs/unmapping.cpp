// The C library's ways to take memory away, move it or protect it.
//
// Where there is a userfaultfd, these only hold copies back until the kernel has reported. Where
// there is none, they are all that the daemon hears.
#include "verbs/unmapping.hpp"

#include <gnu/libc-version.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <valgrind/valgrind.h>

#include <cstdarg>

#include "base/pages.hpp"
#include "shim/interpose.hpp"
#include "verbs/change.hpp"
#include "verbs/mappings.hpp"
#include "verbs/registrations.hpp"

extern "C" void* __curbrk;

#ifdef __aarch64__
#define UROCE_FIRST_GLIBC "GLIBC_2.17"
#else
#define UROCE_FIRST_GLIBC "GLIBC_2.2.5"
#endif

// As UROCE_INTERPOSE, but under a hidden version: programs' calls come here, while dlsym still
// finds the C library's function. libfabric, UCX and Open MPI patch what dlsym finds.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define UROCE_INTERPOSE_UNSEEN(Result, name, parameters)                                       \
    [[maybe_unused]] static constinit uroce::shim::Next<Result parameters> next_##name{#name}; \
    __asm__(".symver uroce_" #name "," #name "@" UROCE_FIRST_GLIBC ",remove");                 \
    extern "C" [[gnu::visibility("default")]] Result uroce_##name parameters
// NOLINTEND(bugprone-macro-parentheses)

namespace uroce::verbs {
namespace {

bool allocator_is_glibc = false;

uint64_t number(const void* address) { return reinterpret_cast<uint64_t>(address); }
Interval pages_at(const void* start, size_t size) { return pages_of(number(start), size); }

// glibc's allocator makes its system calls itself, so its two ways of returning memory are
// followed here. Other allocators call munmap and madvise.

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

template <class Function>
const void* library_of(Function* function) {
    Dl_info found{};
    return ::dladdr(reinterpret_cast<const void*>(function), &found) ? found.dli_fbase : nullptr;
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

UROCE_INTERPOSE_UNSEEN(int, munmap, (void* start, size_t size)) {
    Change change(pages_at(start, size));
    const int result = next_munmap(start, size);
    if (result == 0) change.lose_all();
    return result;
}

UROCE_INTERPOSE_UNSEEN(void*, mmap,
                       (void* at, size_t size, int rights, int flags, int fd, off_t offset)) {
    if (!(flags & MAP_FIXED)) return next_mmap(at, size, rights, flags, fd, offset);
    Change change(pages_at(at, size));
    void* result = next_mmap(at, size, rights, flags, fd, offset);
    if (result != MAP_FAILED) change.lose_all();
    return result;
}

UROCE_INTERPOSE_UNSEEN(void*, mmap64,
                       (void* at, size_t size, int rights, int flags, int fd, off_t offset)) {
    return uroce_mmap(at, size, rights, flags, fd, offset);
}

static void* remap_in_parts(Interval whole, size_t size, int flags, void* target);

UROCE_INTERPOSE_UNSEEN(void*, mremap, (void* start, size_t old_size, size_t size, int flags, ...)) {
    va_list rest;
    va_start(rest, flags);
    void* target = flags & (MREMAP_FIXED | MREMAP_DONTUNMAP) ? va_arg(rest, void*) : nullptr;
    va_end(rest);
    Change replaced(flags & MREMAP_FIXED ? pages_at(target, size) : Interval());
    Change moved(pages_at(start, old_size));
    void* result = next_mremap(start, old_size, size, flags, target);
    if (result == MAP_FAILED && errno == EFAULT && would_be_one_mapping(pages_at(start, old_size)))
        result = remap_in_parts(pages_at(start, old_size), page_end(size), flags, target);
    if (result == MAP_FAILED) return result;
    replaced.lose_all();
    moved.keep(page_end(size), number(result));
    return result;
}

// mremap takes only one mapping. The kernel joins neighbours that are alike, but not if one was
// watched by userfaultfd before the other came.
static void* remap_in_parts(Interval whole, size_t size, int flags, void* target) {
    const auto pointer = [](uint64_t address) { return reinterpret_cast<void*>(address); };
    const Interval kept{whole.from, whole.from + std::min(size, whole.size())};
    const uint64_t growth = size - kept.size();
    if (!(flags & MREMAP_FIXED)) {
        const Interval last = mapping_at(kept.to - 1) & kept;
        if (!(flags & MREMAP_DONTUNMAP) &&
            next_mremap(pointer(last.from), last.size(), last.size() + growth, 0) != MAP_FAILED)
            return pointer(whole.from);
        if (!(flags & MREMAP_MAYMOVE)) return MAP_FAILED;
        target = next_mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (target == MAP_FAILED) return target;
    }
    for (Interval part{kept.from, kept.from}; part.to < kept.to;) {
        part = mapping_at(part.to) & Interval{part.to, kept.to};
        if (part.empty() ||
            next_mremap(pointer(part.from), part.size(),
                        part.size() + (part.to == kept.to ? growth : 0), flags | MREMAP_FIXED,
                        pointer(number(target) + (part.from - kept.from))) == MAP_FAILED)
            return MAP_FAILED;
    }
    if (kept.to < whole.to) ::munmap(pointer(kept.to), whole.to - kept.to);
    return target;
}

UROCE_INTERPOSE_UNSEEN(int, madvise, (void* start, size_t size, int advice)) {
    // The kernel frees no pinned page for this, but userfaultfd reports it like MADV_DONTNEED.
    if (advice == MADV_FREE && is_registered(pages_at(start, size)))
        return next_madvise(start, 0, advice);
    if (advice != MADV_DONTNEED && advice != MADV_DONTNEED_LOCKED)
        return next_madvise(start, size, advice);
    Change change(pages_at(start, size), true);
    const int result = next_madvise(start, size, advice);
    // With a hole in the range, it does the rest and then fails.
    if (result == 0 || errno == ENOMEM) change.lose_all();
    return result;
}

UROCE_INTERPOSE_UNSEEN(int, shmdt, (const void* start)) {
    Change change(Registrations::exist() ? mapping_at(number(start)) : Interval());
    const int result = next_shmdt(start);
    if (result == 0) change.lose_all();
    return result;
}

// The NIC's access stays, but the shim must no longer copy small payloads by itself.
UROCE_INTERPOSE(int, mprotect, (void* start, size_t size, int rights)) {
    const bool keeps_rights = (rights & PROT_READ) && (rights & PROT_WRITE);
    const Change change(keeps_rights ? Interval() : pages_at(start, size));
    return next_mprotect(start, size, rights);
}

UROCE_INTERPOSE(int, pkey_mprotect, (void* start, size_t size, int rights, int key)) {
    const Change change(pages_at(start, size));
    return next_pkey_mprotect(start, size, rights, key);
}

UROCE_INTERPOSE(int, ioctl, (int fd, unsigned long request, ...)) {
    va_list rest;
    va_start(rest, request);
    void* argument = va_arg(rest, void*);
    va_end(rest);
    const int result = next_ioctl(fd, request, argument);
    if (result == 0 || static_cast<uint32_t>(request) != UFFDIO_REGISTER || errno != EBUSY)
        return result;
    const uffdio_range& range = static_cast<const uffdio_register*>(argument)->range;
    yield_userfaults({range.start, range.start + range.len});
    return next_ioctl(fd, request, argument);
}

bool wrappers_may_allocate() { return allocator_is_glibc; }

// No sanitizer or allocator has a pkey_mprotect of its own.
bool wrappers_are_in_effect() {
    static constinit std::atomic<int> known = -1;
    if (known < 0)
        known = library_of(::dlsym(::dlopen(nullptr, RTLD_LAZY), "pkey_mprotect")) ==
                library_of(number);
    return known;
}

// dlsym allocates and frees, so an allocator cannot call it. With -z initfirst, this runs even
// before a sanitizer starts.
[[gnu::constructor(101)]] static void find_next_functions() {
    next_free.find(), next_realloc.find(), next_munmap.find(), next_mmap.find(), next_mremap.find();
    next_madvise.find(), next_shmdt.find(), next_mprotect.find(), next_pkey_mprotect.find();
    next_ioctl.find();
    // Valgrind replaces the allocator inside the C library.
    allocator_is_glibc = library_of(next_free.find()) == library_of(::gnu_get_libc_version()) &&
                         !RUNNING_ON_VALGRIND;
}

}  // namespace uroce::verbs
