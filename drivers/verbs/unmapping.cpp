// The C library's ways to take memory away, move it or protect it.
//
// Where there is a userfaultfd, these only hold copies back until the kernel has reported. Where
// there is none, they are all that the daemon hears.
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>

#include <cstdarg>

#include "base/pages.hpp"
#include "shim/interpose.hpp"
#include "verbs/change.hpp"
#include "verbs/mappings.hpp"
#include "verbs/registrations.hpp"
#include "verbs/wrappers.hpp"

namespace uroce::verbs {
namespace {

// A thread takes away the rights of a key without any call.
constinit std::atomic<bool> has_protection_keys = false;

Interval pages_at(const void* start, size_t size) { return pages_of(number(start), size); }

MemoryMap memory_map() { return MemoryMap(spare_maps()); }

// Each takes the function that makes the call, and then its arguments.

int unmap(auto& call, void* start, size_t size) {
    Change change(pages_at(start, size));
    const int result = call(start, size);
    if (result == 0) change.lose_all();
    return result;
}

void* map(auto& call, void* at, size_t size, int rights, int flags, int fd, off_t offset) {
    Change change(flags & MAP_FIXED ? pages_at(at, size) : Interval());
    void* result = call(at, size, rights, flags, fd, offset);
    if (result != MAP_FAILED) change.lose_all();
    return result;
}

// mremap takes only one mapping. The kernel joins neighbours that are alike, but not if one was
// watched by userfaultfd before the other came.
void* remap_in_parts(auto& call, Interval whole, size_t size, int flags, void* target) {
    const auto pointer = [](uint64_t address) { return reinterpret_cast<void*>(address); };
    const Interval kept{whole.from, whole.from + std::min(size, whole.size())};
    const uint64_t growth = size - kept.size();
    if (!(flags & MREMAP_FIXED)) {
        const Interval last = memory_map().mapping_at(kept.to - 1) & kept;
        if (!(flags & MREMAP_DONTUNMAP) &&
            call(pointer(last.from), last.size(), last.size() + growth, 0, nullptr) != MAP_FAILED)
            return pointer(whole.from);
        if (!(flags & MREMAP_MAYMOVE)) return MAP_FAILED;
        target = ::mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (target == MAP_FAILED) return target;
    }
    for (Interval part{kept.from, kept.from}; part.to < kept.to;) {
        part = memory_map().mapping_at(part.to) & Interval{part.to, kept.to};
        if (part.empty() ||
            call(pointer(part.from), part.size(), part.size() + (part.to == kept.to ? growth : 0),
                 flags | MREMAP_FIXED,
                 pointer(number(target) + (part.from - kept.from))) == MAP_FAILED)
            return MAP_FAILED;
    }
    if (kept.to < whole.to) ::munmap(pointer(kept.to), whole.to - kept.to);
    return target;
}

void* remap(auto& call, void* start, size_t old_size, size_t size, int flags, void* target) {
    const Interval pages = pages_at(start, old_size);
    Change replaced(flags & MREMAP_FIXED ? pages_at(target, size) : Interval());
    Change moved(pages);
    // Linux 6.17 makes such a move mapping by mapping, and gives up halfway at a watched one.
    const bool only_moves =
        flags == (MREMAP_MAYMOVE | MREMAP_FIXED) && page_end(size) == pages.size();
    bool in_parts = only_moves && number(start) == pages.from && Registrations::have_existed() &&
                    (pages & pages_at(target, size)).empty() && memory_map().is_split(pages, false);
    void* result = in_parts ? MAP_FAILED : call(start, old_size, size, flags, target);
    in_parts = in_parts || (result == MAP_FAILED && errno == EFAULT &&
                            Registrations::have_existed() && memory_map().is_split(pages, true));
    if (in_parts) result = remap_in_parts(call, pages, page_end(size), flags, target);
    if (result == MAP_FAILED) return result;
    replaced.lose_all();
    moved.keep(page_end(size), number(result));
    return result;
}

int advise_kernel(auto& call, void* start, size_t size, int advice) {
    // The kernel frees no pinned page for this, but userfaultfd reports it like MADV_DONTNEED.
    if (advice == MADV_FREE && is_registered(pages_at(start, size))) size = 0;
    // MADV_GUARD_INSTALL, of Linux 6.13. No userfaultfd reports it.
    constexpr int kInstallGuard = 102;
    const bool discards =
        advice == MADV_DONTNEED || advice == MADV_DONTNEED_LOCKED || advice == kInstallGuard;
    Change change(discards ? pages_at(start, size) : Interval(), true);
    const int result = call(start, size, advice);
    // With a hole in the range, it does the rest and then fails.
    if (result == 0 || errno == ENOMEM) change.lose_all();
    return result;
}

// The NIC's access stays, but the shim must no longer copy small payloads by itself.
int protect(auto& call, void* start, size_t size, int rights) {
    const bool keeps_rights = (rights & PROT_READ) && (rights & PROT_WRITE);
    const Change change(keeps_rights ? Interval() : pages_at(start, size));
    return call(start, size, rights);
}

// A mapping takes only one userfaultfd, and the program's comes first.
int control(const auto& call, uint32_t request, const void* argument) {
    const int result = call();
    const bool may_be_ours = (request == UFFDIO_REGISTER && errno == EBUSY) ||
                             (request == UFFDIO_UNREGISTER && errno == EINVAL);
    if (result >= 0 || !may_be_ours) return result;
    // Both arguments start with it.
    const auto& range = *static_cast<const uffdio_range*>(argument);
    yield_userfaults({range.start, range.start + range.len});
    return call();
}

}  // namespace

UROCE_INTERPOSE_UNSEEN(int, munmap, (void* start, size_t size)) {
    return unmap(next_munmap, start, size);
}

UROCE_INTERPOSE_UNSEEN(void*, mmap,
                       (void* at, size_t size, int rights, int flags, int fd, off_t offset)) {
    return map(next_mmap, at, size, rights, flags, fd, offset);
}

UROCE_INTERPOSE_UNSEEN(void*, mmap64,
                       (void* at, size_t size, int rights, int flags, int fd, off_t offset)) {
    return map(next_mmap, at, size, rights, flags, fd, offset);
}

UROCE_INTERPOSE_UNSEEN(void*, mremap, (void* start, size_t old_size, size_t size, int flags, ...)) {
    va_list rest;
    va_start(rest, flags);
    void* target = flags & (MREMAP_FIXED | MREMAP_DONTUNMAP) ? va_arg(rest, void*) : nullptr;
    va_end(rest);
    return remap(next_mremap, start, old_size, size, flags, target);
}

UROCE_INTERPOSE_UNSEEN(int, madvise, (void* start, size_t size, int advice)) {
    return advise_kernel(next_madvise, start, size, advice);
}

UROCE_INTERPOSE_UNSEEN(void*, shmat, (int segment, const void* at, int flags)) {
    shmid_ds status{};
    const bool replaces = (flags & SHM_REMAP) && ::shmctl(segment, IPC_STAT, &status) == 0;
    Change change(replaces ? pages_of(page_start(number(at)), status.shm_segsz) : Interval());
    void* result = next_shmat(segment, at, flags);
    if (result != MAP_FAILED) change.lose_all();
    return result;
}

UROCE_INTERPOSE_UNSEEN(int, shmdt, (const void* start)) {
    Change change(Registrations::exist() ? memory_map().mapping_at(number(start)) : Interval());
    const int result = next_shmdt(start);
    if (result == 0) change.lose_all();
    return result;
}

UROCE_INTERPOSE(int, mprotect, (void* start, size_t size, int rights)) {
    return protect(next_mprotect, start, size, rights);
}

UROCE_INTERPOSE(int, pkey_mprotect, (void* start, size_t size, int rights, int key)) {
    if (key > 0) has_protection_keys = true;
    const Change change(pages_at(start, size));
    return next_pkey_mprotect(start, size, rights, key);
}

// The way round the C library's wrappers that allocators and memory hooks take.
UROCE_INTERPOSE(long, syscall, (long call, void* a, long b, long c, long d, long e, long f)) {
    const auto as_status = [&](void* start, auto... rest) {
        std::array<long, 5> words{(long)rest...};
        return next_syscall(call, start, words[0], words[1], words[2], words[3], words[4]);
    };
    const auto as_address = [&](auto... arguments) {
        return reinterpret_cast<void*>(as_status(arguments...));
    };
    if (call == SYS_ioctl && (b == UFFDIO_REGISTER || b == UFFDIO_UNREGISTER))
        return control([&] { return as_status(a, b, c); }, b, reinterpret_cast<void*>(c));
    switch (Registrations::may_exist() || call == SYS_mremap ? call : -1) {
    case SYS_munmap: return unmap(as_status, a, b);
    case SYS_mmap: return number(map(as_address, a, b, c, d, e, f));
    case SYS_mremap: return number(remap(as_address, a, b, c, d, reinterpret_cast<void*>(e)));
    case SYS_madvise: return advise_kernel(as_status, a, b, c);
    case SYS_mprotect: return protect(as_status, a, b, c);
    default: return next_syscall(call, a, b, c, d, e, f);
    }
}

UROCE_INTERPOSE(int, ioctl, (int fd, unsigned long request, ...)) {
    va_list rest;
    va_start(rest, request);
    void* argument = va_arg(rest, void*);
    va_end(rest);
    return control([&] { return next_ioctl(fd, request, argument); }, request, argument);
}

// No sanitizer or allocator has a pkey_mprotect of its own.
bool wrappers_see_protection() {
    static constinit std::atomic<int> known = -1;
    if (known < 0)
        known = shim::library_of(::dlsym(::dlopen(nullptr, RTLD_LAZY), "pkey_mprotect")) ==
                shim::library_of(number);
    return known && !has_protection_keys;
}

// An allocator cannot call dlsym, which may allocate. With -z initfirst, none has started yet.
[[gnu::constructor(101)]] static void find_next_functions() {
    next_munmap.find(), next_mmap.find(), next_mremap.find(), next_madvise.find();
    next_shmat.find(), next_shmdt.find(), next_mprotect.find(), next_syscall.find();
}

}  // namespace uroce::verbs
