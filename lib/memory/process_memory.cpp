#include "memory/process_memory.hpp"

#include <linux/magic.h>
#include <sys/vfs.h>

#include <algorithm>

#include "base/error.hpp"

namespace uroce::memory {
namespace {

// Any other kind of file could block a worker for as long as its owner likes.
bool is_in_procfs(const Fd& file) {
    struct statfs status{};
    return ::fstatfs(file.get(), &status) == 0 && status.f_type == PROC_SUPER_MAGIC;
}

}  // namespace

ProcessMemory::ProcessMemory(const ucred& process, Fd memory_file, uint64_t probe_address)
    : pid_(process.pid) {
    if (process.uid == ::geteuid() && can_read(probe_address)) return;
    file_ = std::move(memory_file);
    if (!is_in_procfs(file_) || !can_read(probe_address))
        fail(EPERM,
             "cannot reach the memory of process {}: neither process_vm_readv nor its "
             "/proc/self/mem works",
             pid_);
}

bool ProcessMemory::can_read(uint64_t address) {
    char byte = 0;
    const iovec local{&byte, 1};
    const iovec remote{reinterpret_cast<void*>(address), 1};
    return transfer(Direction::read, {&local, 1}, {&remote, 1}) == 1;
}

size_t ProcessMemory::transfer(Direction direction, std::span<const iovec> local,
                               std::span<const iovec> remote) {
    if (revoked_.load(std::memory_order_relaxed)) return 0;
    if (file_) return transfer_by_file(direction, local, remote);
    const auto call = direction == Direction::read ? ::process_vm_readv : ::process_vm_writev;
    return std::max<ssize_t>(
        call(pid_, local.data(), local.size(), remote.data(), remote.size(), 0), 0);
}

size_t ProcessMemory::transfer_by_file(Direction direction, std::span<const iovec> local,
                                       std::span<const iovec> remote) const {
    const auto call = direction == Direction::read ? ::preadv : ::pwritev;
    size_t total = 0;
    for (const iovec& piece : remote) {
        int count = 0;
        for (size_t size = 0; size < piece.iov_len; ++count) size += local[count].iov_len;
        const size_t moved = std::max<ssize_t>(
            call(file_.get(), local.data(), count, reinterpret_cast<off_t>(piece.iov_base)), 0);
        total += moved;
        if (moved < piece.iov_len) break;
        local = local.subspan(count);
    }
    return total;
}

}  // namespace uroce::memory
