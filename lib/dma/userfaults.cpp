#include "dma/userfaults.hpp"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/uio.h>

#include <filesystem>

#include "base/error.hpp"

namespace uroce::dma {
namespace {

// UFFD_FEATURE_WP_ASYNC, of Linux 6.7. It lets private mappings of files be watched too.
constexpr uint64_t kAnyMapping = 1 << 15;
constexpr uint64_t kEvents =
    UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP;

// Any other file might act on these ioctls with the daemon's privileges.
bool start(const Fd& file, uint64_t features) {
    std::error_code ignored;
    if (std::filesystem::read_symlink(fmt::format("/proc/self/fd/{}", file.get()), ignored) !=
        "anon_inode:[userfaultfd]")
        return false;
    ::fcntl(file.get(), F_SETFL, O_NONBLOCK);
    for (const uint64_t wanted : {features | kAnyMapping, features})
        if (uffdio_api api{UFFD_API, wanted}; ::ioctl(file.get(), UFFDIO_API, &api) == 0)
            return true;
    return false;
}

bool add(const Fd& file, Interval pages) {
    uffdio_register request{{pages.from, pages.size()}, UFFDIO_REGISTER_MODE_WP};
    return ::ioctl(file.get(), UFFDIO_REGISTER, &request) == 0;
}

void remove(const Fd& file, Interval pages) {
    uffdio_range range{pages.from, pages.size()};
    ::ioctl(file.get(), UFFDIO_UNREGISTER, &range);
}

// O_NONBLOCK belongs to the open file, which a client could keep and change.
bool read_without_waiting(const Fd& file, uffd_msg& message) {
    ::fcntl(file.get(), F_SETFL, O_NONBLOCK);
    const iovec whole{&message, sizeof message};
    ssize_t size = ::preadv2(file.get(), &whole, 1, -1, RWF_NOWAIT);
    if (size < 0 && errno == EOPNOTSUPP)
        size = ::readv(file.get(), &whole, 1);  // before Linux 6.10
    return size == sizeof message;
}

}  // namespace

Userfaults::Userfaults(Fd events, Fd probe) {
    if (!start(events, kEvents) || !start(probe, 0)) return;
    events_ = std::move(events);
    probe_ = std::move(probe);
}

bool Userfaults::watch(Interval pages) const { return events_ && add(events_, pages); }

void Userfaults::unwatch(Interval pages) const { remove(events_, pages); }

// A mapping takes only one userfaultfd.
bool Userfaults::is_watched(Interval pages) const {
    if (!add(probe_, pages)) return errno == EBUSY;
    remove(probe_, pages);
    return false;
}

// The kernel gives this answer before it looks at the argument.
bool Userfaults::is_changing() const {
    uffdio_writeprotect nothing{};
    return events_ && ::ioctl(events_.get(), UFFDIO_WRITEPROTECT, &nothing) != 0 && errno == EAGAIN;
}

std::optional<Userfaults::Event> Userfaults::read() const {
    for (uffd_msg message{}; read_without_waiting(events_, message);) {
        const auto& remap = message.arg.remap;
        const Interval removed{message.arg.remove.start, message.arg.remove.end};
        if (message.event == UFFD_EVENT_UNMAP) return Event{Event::unmapped, removed};
        if (message.event == UFFD_EVENT_REMOVE) return Event{Event::discarded, removed};
        if (message.event == UFFD_EVENT_REMAP)
            return Event{Event::moved, {remap.from, remap.from + remap.len}, remap.to};
    }
    return std::nullopt;
}

}  // namespace uroce::dma
