#include "dma/process_memory.hpp"

#include <linux/capability.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>

#include <algorithm>

#include "base/error.hpp"

namespace uroce::dma {
namespace {

// Shorter than it takes a new program to start, and long enough to make the check cheap.
constexpr Duration kVouchingTime = std::chrono::microseconds(100);

// Any other file could block a worker, or act on a write with the daemon's privileges. Names can
// be forged with mounts, but no other writable file of /proc seeks to a negative offset.
bool is_memory_file(const Fd& file) {
    constexpr off_t kNegative = INT64_MIN / 2;
    struct statfs system{};
    struct stat status{};
    return ::fstatfs(file.get(), &system) == 0 && system.f_type == PROC_SUPER_MAGIC &&
           ::fstat(file.get(), &status) == 0 && status.st_mode == (S_IFREG | S_IRUSR | S_IWUSR) &&
           ::lseek(file.get(), kNegative, SEEK_SET) == kNegative;
}

bool may_trace_anything(pid_t pid) {
    __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, pid};
    __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3]{};
    return ::syscall(SYS_capget, &header, sets) == 0 && (sets[0].effective >> CAP_SYS_PTRACE & 1);
}

bool shares_user_namespace(pid_t pid) {
    struct stat ours{};
    struct stat theirs{};
    return ::stat("/proc/self/ns/user", &ours) == 0 &&
           ::stat(fmt::format("/proc/{}/ns/user", pid).c_str(), &theirs) == 0 &&
           ours.st_ino == theirs.st_ino;
}

// A PID can come to mean any process, so its owner must be able to reach whatever we can.
bool is_our_equal(const ucred& process) {
    if (process.pid == 0 || process.uid != ::geteuid()) return false;
    return !may_trace_anything(0) ||
           (may_trace_anything(process.pid) && shares_user_namespace(process.pid));
}

}  // namespace

ProcessMemory::ProcessMemory(const ucred& process, Fd memory_file, uint64_t probe_address)
    : pid_(process.pid),
      file_(std::move(memory_file)),
      probe_address_(probe_address),
      trusted_(is_our_equal(process)),
      by_pid_(trusted_) {
    if (file_ && !is_memory_file(file_))
        fail(EPERM, "the descriptor from process {} is not its /proc/self/mem", pid_);
    if (!can_read())
        fail(EPERM,
             "cannot reach the memory of process {}: neither process_vm_readv nor its "
             "/proc/self/mem works",
             pid_);
}

bool ProcessMemory::can_read() {
    char byte = 0;
    const iovec local{&byte, 1};
    const iovec remote{reinterpret_cast<void*>(probe_address_), 1};
    return transfer(Direction::read, {&local, 1}, {&remote, 1}) == 1;
}

bool ProcessMemory::exists() {
    char byte = 0;
    return !revoked_ &&
           (!file_ || ::pread(file_.get(), &byte, 1, static_cast<off_t>(probe_address_)) != 0);
}

// The control plane hears of an exec or an exit only some time later. The file ends at once.
bool ProcessMemory::is_same_program() {
    const Time now = Clock::now();
    if (now < vouched_until_.load(std::memory_order_relaxed)) return true;
    if (!exists()) return false;
    vouched_until_.store(now + kVouchingTime, std::memory_order_relaxed);
    return true;
}

size_t ProcessMemory::transfer(Direction direction, std::span<const iovec> local,
                               std::span<const iovec> remote) {
    if (revoked_.load(std::memory_order_relaxed)) return 0;
    if (!by_pid_) return transfer_by_file(direction, local, remote);
    if (!is_same_program()) return 0;
    const auto call = direction == Direction::read ? ::process_vm_readv : ::process_vm_writev;
    const ssize_t moved = call(pid_, local.data(), local.size(), remote.data(), remote.size(), 0);
    if (moved >= 0 || errno == EFAULT) return std::max<ssize_t>(moved, 0);
    // The file outlives the main thread, a change of user and a change of ptrace grants.
    if (errno != ENOMEM && file_) by_pid_ = false;
    return transfer_by_file(direction, local, remote);
}

size_t ProcessMemory::force(Direction direction, iovec local, iovec remote) {
    if (!file_ || revoked_) return transfer(direction, {&local, 1}, {&remote, 1});
    return transfer_by_file(direction, {&local, 1}, {&remote, 1});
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

}  // namespace uroce::dma
