#include "dma/mapped_file.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <atomic>
#include <csetjmp>
#include <csignal>
#include <cstring>

#include "base/error.hpp"
#include "base/store_once.hpp"

namespace uroce::dma {
namespace {

// Well within the 65,530 mappings and the address space that a process gets.
constexpr size_t kMostMapped = 16384;
constexpr uint64_t kMostBytesMapped = uint64_t{1} << 42;
size_t files_mapped = 0;
uint64_t bytes_mapped = 0;

thread_local sigjmp_buf* copy_in_progress = nullptr;

void on_bus_error(int signal) {
    if (copy_in_progress) ::siglongjmp(*copy_in_progress, 1);
    std::signal(signal, SIG_DFL);
    std::raise(signal);
}

void catch_bus_errors() {
    struct sigaction action{};
    action.sa_handler = on_bus_error;
    action.sa_flags = SA_NODEFER;
    ::sigaction(SIGBUS, &action, nullptr);
}

}  // namespace

MappedFile::MappedFile(const Fd& path, const Range& range) {
    struct statfs system{};
    struct stat status{};
    check(::fstatfs(path.get(), &system), "examine a shared file");
    check(::fstat(path.get(), &status), "examine a shared file");
    if ((system.f_type != TMPFS_MAGIC && system.f_type != HUGETLBFS_MAGIC) ||
        !S_ISREG(status.st_mode))
        fail(EOPNOTSUPP, "the file is not in memory");
    if (files_mapped == kMostMapped ||
        range.length > kMostBytesMapped - std::min(bytes_mapped, kMostBytesMapped))
        fail(ENOMEM, "too many files are mapped");

    const Fd file(check(::open(fmt::format("/proc/self/fd/{}", path.get()).c_str(),
                               (range.writable ? O_RDWR : O_RDONLY) | O_CLOEXEC | O_NONBLOCK),
                        "open a shared file"));
    const uint64_t page_size = system.f_bsize;
    const uint64_t lead = range.offset % page_size;
    size_ = (lead + range.length + page_size - 1) / page_size * page_size;
    mapping_ = ::mmap(nullptr, size_, PROT_READ | (range.writable ? PROT_WRITE : 0), MAP_SHARED,
                      file.get(), static_cast<off_t>(range.offset - lead));
    check(mapping_ == MAP_FAILED ? -1 : 0, "map a shared file");
    distance_ = reinterpret_cast<uint64_t>(mapping_) + lead - range.address;
    if (files_mapped++ == 0) catch_bus_errors();
    bytes_mapped += size_;
}

MappedFile::~MappedFile() {
    ::munmap(mapping_, size_);
    --files_mapped;
    bytes_mapped -= size_;
}

size_t MappedFile::transfer(Direction direction, std::span<const iovec> local,
                            std::span<const iovec> remote) {
    volatile size_t moved = 0;
    const auto copy = [&] {
        const iovec* ours = local.data();
        for (const iovec& piece : remote) {
            auto* at = static_cast<uint8_t*>(piece.iov_base) + distance_;
            for (const uint8_t* end = at + piece.iov_len; at < end; at += ours++->iov_len) {
                direction == Direction::read ? void(std::memcpy(ours->iov_base, at, ours->iov_len))
                                             : store_once(at, ours->iov_base, ours->iov_len);
                std::atomic_signal_fence(std::memory_order_release);
                moved = moved + ours->iov_len;
            }
        }
    };
    sigjmp_buf fault;
    copy_in_progress = &fault;
    if (sigsetjmp(fault, 0) == 0) copy();
    copy_in_progress = nullptr;
    return moved;
}

}  // namespace uroce::dma
