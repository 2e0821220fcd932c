#include "verbs/mappings.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>

#include <array>
#include <atomic>
#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <optional>
#include <string_view>

#include "base/pages.hpp"
#include "shim/saved_errno.hpp"
#include "shim/uncancellable.hpp"

namespace uroce::verbs {
namespace {

// A quarter of the mappings that Linux allows a process by default.
constexpr unsigned kMostAliases = 16384;
std::atomic<unsigned> aliases = 0;

struct Area {
    Interval addresses;
    bool is_shared = false;
    uint8_t rights = 0;  // PROT_READ and so on
    uint64_t offset = 0;
    dev_t device = 0;
    uint64_t inode = 0;
    std::array<char, 256> name{};  // empty if it is longer

    bool is_private_anonymous() const {
        return !is_shared &&
               (inode == 0 || std::string_view(name.data()).starts_with("/anon_hugepage"));
    }
};

// struct procmap_query, of Linux 6.11.
struct AreaQuery {
    static constexpr uint64_t kShared = 8;

    uint64_t size = sizeof(AreaQuery);
    uint64_t query_flags = 0, address = 0;
    uint64_t start = 0, end = 0, flags = 0, page_size = 0, offset = 0, inode = 0;
    uint32_t major = 0, minor = 0, name_size = 0, build_id_size = 0;
    char* name = nullptr;
    char* build_id = nullptr;
};
constexpr unsigned long kQueryArea = _IOWR('f', 17, AreaQuery);

// Finds mappings by rising addresses, with little stack and no allocation.
class Areas {
public:
    explicit Areas(const shim::OpenFile& spare)
        : spare_(spare.fd()), file_(spare ? Fd() : open_maps()) {}

    std::optional<Area> at(uint64_t address) {
        Area area;
        AreaQuery query{
            .address = address, .name_size = area.name.size(), .name = area.name.data()};
        while (::ioctl(descriptor(), kQueryArea, &query) != 0) {
            if (errno == ENOENT) return std::nullopt;
            if (errno != ENAMETOOLONG) return read_up_to(address);
            query = {.address = address};
        }
        area.addresses = {query.start, query.end};
        area.is_shared = query.flags & AreaQuery::kShared;
        area.rights = query.flags & (PROT_READ | PROT_WRITE | PROT_EXEC);
        area.offset = query.offset;
        area.device = makedev(query.major, query.minor);
        area.inode = query.inode;
        return area;
    }

private:
    int descriptor() const { return file_ ? file_.get() : spare_; }

    // An older kernel has only the text. Two threads that read it through one open file would make
    // the kernel start over at each read, and it ends with the thread that opened it.
    std::optional<Area> read_up_to(uint64_t address) {
        if (!file_ && offset_ == 0) file_ = open_maps();
        for (std::array<char, 384> line; read_line(line);) {
            Area area;
            char rights[5]{};
            unsigned major = 0, minor = 0;
            std::sscanf(line.data(),
                        "%" SCNx64 "-%" SCNx64 " %4s %" SCNx64 " %x:%x %" SCNu64 " %255[^\n]",
                        &area.addresses.from, &area.addresses.to, rights, &area.offset, &major,
                        &minor, &area.inode, area.name.data());
            if (address < area.addresses.from) break;
            if (address >= area.addresses.to) continue;
            area.is_shared = rights[3] == 's';
            for (const int bit : {0, 1, 2}) area.rights |= (rights[bit] != '-') << bit;
            area.device = makedev(major, minor);
            return area;
        }
        return std::nullopt;
    }

    // Keeps as much as fits.
    bool read_line(std::span<char> line) {
        for (size_t size = 0;; unread_.remove_prefix(1)) {
            if (unread_.empty()) {
                const ssize_t got = ::pread(descriptor(), text_.data(), text_.size(), offset_);
                if (got <= 0) return false;
                offset_ += got;
                unread_ = {text_.data(), static_cast<size_t>(got)};
            }
            if (unread_.front() == '\n') {
                unread_.remove_prefix(1);
                line[size] = '\0';
                return true;
            }
            if (size + 1 < line.size()) line[size++] = unread_.front();
        }
    }

    const shim::SavedErrno saved_errno_;
    const shim::Uncancellable uncancellable_;
    const int spare_;
    Fd file_;
    off_t offset_ = 0;
    std::array<char, 1024> text_;
    std::string_view unread_;
};

Fd open_if_mapped(const char* name, const Area& area) {
    Fd path(::open(name, O_PATH | O_CLOEXEC));
    return shim::OpenFile(path.get()).is_file(area.device, area.inode) ? std::move(path) : Fd();
}

// Only a privileged process may open /proc/self/map_files. A file without a name is looked for
// among the newest descriptors, then among the first.
Fd find_file(const Area& area) {
    constexpr int kMostTried = 128;
    const std::string_view name = area.name.data();
    if (!name.ends_with(" (deleted)")) return open_if_mapped(area.name.data(), area);
    if (name.starts_with("/dev/zero") || name.starts_with("/SYSV") ||
        name.starts_with("/anon_hugepage"))
        return {};
    const int newest = std::max(Fd(::open("/", O_PATH | O_CLOEXEC)).get(), 0);
    for (int tried = 0; tried < 2 * kMostTried; ++tried) {
        const int number =
            tried < std::min(newest, kMostTried) ? newest - 1 - tried : 2 * kMostTried - 1 - tried;
        if (shim::OpenFile(number).is_file(area.device, area.inode))
            if (Fd path =
                    open_if_mapped(fmt::format("/proc/thread-self/fd/{}", number).c_str(), area))
                return path;
    }
    return {};
}

}  // namespace

// These use syscall, to stay clear of other libraries' hooks on madvise and the like.
bool fault_in(uint64_t address, uint64_t length, bool writable) {
    const uint64_t start = page_start(address);
    return ::syscall(SYS_madvise, start, address - start + length,
                     writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ) == 0;
}

// /proc/self is the main thread, which may have ended.
Fd open_maps() { return Fd(::open("/proc/thread-self/maps", O_RDONLY | O_CLOEXEC)); }

Alias::Alias(Interval pages) : original_(pages) {
    if (aliases >= kMostAliases) return;
    long start = ::syscall(SYS_mremap, pages.from, 0L, pages.size(), MREMAP_MAYMOVE, 0L);
    if (start == -1) return;
    // Away from the kernel's choice, which may be a hole that the program has made and will fill.
    static std::atomic<uint64_t> offset = 0;
    const uint64_t far =
        page_start(start / 2) + offset.fetch_add(pages.size()) % (uint64_t{1} << 40);
    const long place =
        ::syscall(SYS_mmap, far, pages.size(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0L);
    if (place != -1 && ::syscall(SYS_mremap, start, pages.size(), pages.size(),
                                 MREMAP_MAYMOVE | MREMAP_FIXED, place) == place)
        start = place;
    else if (static_cast<uint64_t>(place) == far)
        ::syscall(SYS_munmap, place, pages.size());
    ++aliases;
    pages_ = {static_cast<uint64_t>(start), start + pages.size()};
    ::syscall(SYS_madvise, start, pages.size(), MADV_DONTFORK);
}

Alias::~Alias() {
    if (pages_.empty()) return;
    ::syscall(SYS_munmap, pages_.from, pages_.size());
    --aliases;
}

SharedPages MemoryMap::examine(abi::RegisterRegion& region) const {
    const Interval pages = pages_of(region.address, region.length);
    Areas areas(spare_);
    SharedPages shared;
    Interval whole;
    bool is_anonymous = true;
    bool is_read_only_file = true;
    bool is_aliased = true;
    for (uint64_t next = pages.from; next < pages.to; next = whole.to) {
        const std::optional<Area> area = areas.at(next);
        if (!area) return shared;
        whole = whole | area->addresses;
        is_anonymous &= area->is_private_anonymous();
        is_read_only_file &= !area->is_private_anonymous() && !(area->rights & PROT_WRITE);
        if (!area->is_shared) continue;
        Alias alias(area->addresses & pages);
        is_aliased &= static_cast<bool>(alias);
        const bool holds_all = alias.original().size() == pages.size();
        if (holds_all) {
            if (alias) region.alias = alias.start() + (region.address - pages.from);
            region.file_offset = area->offset + (region.address - area->addresses.from);
            shared.file = find_file(*area);
        }
        if (alias) shared.aliases.push_back(std::move(alias));
        if (holds_all) return shared;
    }
    region.is_anonymous = is_anonymous;
    region.is_read_only_file = is_read_only_file;
    // The kernel reports MADV_DONTNEED on shared pages too, which loses nothing.
    if (is_aliased) region.mappings = whole;
    return shared;
}

Interval MemoryMap::mapping_at(uint64_t address) const {
    return Areas(spare_).at(address).value_or(Area()).addresses;
}

bool MemoryMap::is_split(Interval pages, bool alike) const {
    Areas areas(spare_);
    unsigned count = 0;
    std::tuple<uint8_t, dev_t, uint64_t, uint64_t> first;
    for (uint64_t next = pages.from; next < pages.to; ++count) {
        const std::optional<Area> area = areas.at(next);
        if (!area) return false;
        const std::tuple kind{area->rights, area->device, area->inode,
                              area->inode ? area->addresses.from - area->offset : 0};
        if (count == 0) first = kind;
        if (alike && (area->is_shared || kind != first)) return false;
        next = area->addresses.to;
    }
    return count > 1;
}

}  // namespace uroce::verbs
