#include "verbs/backing_file.hpp"

#include <fcntl.h>
#include <glob.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <array>
#include <cinttypes>
#include <climits>
#include <cstdio>
#include <memory>
#include <optional>
#include <span>
#include <string>

namespace uroce::verbs {
namespace {

struct MapsLine {
    uint64_t start = 0;
    uint64_t end = 0;
    std::array<char, 5> rights{};
    uint64_t offset = 0;
    unsigned major = 0;
    unsigned minor = 0;
    uint64_t inode = 0;
    std::string name;
};

// Far cheaper than reading the list of mappings.
bool is_private_page(uint64_t address) {
    constexpr uint64_t kFileOrShared = uint64_t{1} << 61;
    const Fd pages(::open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
    uint64_t entry = 0;
    ::pread(pages.get(), &entry, sizeof entry,
            static_cast<off_t>(address / ::getpagesize() * sizeof entry));
    return !(entry & kFileOrShared);
}

std::optional<MapsLine> mapping_at(uint64_t address) {
    const std::unique_ptr<FILE, int (*)(FILE*)> maps(std::fopen("/proc/self/maps", "re"),
                                                     std::fclose);
    std::array<char, PATH_MAX + 128> text{};
    for (MapsLine line; maps && std::fgets(text.data(), text.size(), maps.get());) {
        int name_at = 0;
        std::sscanf(text.data(), "%" SCNx64 "-%" SCNx64 " %4s %" SCNx64 " %x:%x %" SCNu64 " %n",
                    &line.start, &line.end, line.rights.data(), &line.offset, &line.major,
                    &line.minor, &line.inode, &name_at);
        if (address < line.start || address >= line.end) continue;
        line.name = &text[name_at];
        if (line.name.ends_with('\n')) line.name.pop_back();
        return line;
    }
    return std::nullopt;
}

Fd open_if_mapped(const char* name, const MapsLine& line) {
    Fd path(::open(name, O_PATH | O_CLOEXEC));
    struct stat status{};
    const bool same = path && ::fstat(path.get(), &status) == 0 && status.st_ino == line.inode &&
                      status.st_dev == makedev(line.major, line.minor);
    return same ? std::move(path) : Fd();
}

// Only a privileged process may open /proc/self/map_files.
Fd find_file(const MapsLine& line) {
    Fd path = open_if_mapped(line.name.c_str(), line);
    if (path || !line.name.ends_with(" (deleted)")) return path;
    glob_t descriptors{};
    ::glob("/proc/self/fd/*", GLOB_NOSORT, nullptr, &descriptors);
    for (const char* name : std::span(descriptors.gl_pathv, descriptors.gl_pathc))
        if (!path) path = open_if_mapped(name, line);
    ::globfree(&descriptors);
    return path;
}

}  // namespace

BackingFile find_backing_file(uint64_t address, uint64_t length) {
    if (is_private_page(address)) return {};
    const std::optional<MapsLine> line = mapping_at(address);
    // Anonymous and System V memory is shared too, but has no name by which to truncate it.
    if (!line || line->rights[3] != 's' || line->name.starts_with("/dev/zero") ||
        line->name.starts_with("/SYSV") || line->name.starts_with("/anon_hugepage"))
        return {};
    return {true, length <= line->end - address ? find_file(*line) : Fd(),
            line->offset + (address - line->start)};
}

}  // namespace uroce::verbs
