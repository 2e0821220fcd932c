#include "server/cm_pipes.hpp"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>

#include <array>

#include "abi/cm_commands.hpp"
#include "base/error.hpp"
#include "base/pipe.hpp"

namespace uroce::server {
namespace {

// Two pages, so that tokens can be added while the first is being used up.
constexpr int kPipeSize = 8192;
// A thread takes one token before it asks for an event. The rest keep the channel readable
// meanwhile, and if that thread never gets to ask.
constexpr std::array<char, 128> kTokens{};

// Both ends of a pipe have the same inode. Zero if it is not marked as a channel.
cm::ChannelId channel_of(const Fd& end) {
    struct stat status{};
    check(::fstat(end.get(), &status), "look at an event channel");
    return cm::ChannelId{status.st_mode == abi::kCmChannelMode ? status.st_ino : 0};
}

}  // namespace

CmPipes::CmPipes()
    : abandoned_(check(::epoll_create1(EPOLL_CLOEXEC), "watch event channels")),
      sink_(check(::open("/dev/null", O_WRONLY | O_CLOEXEC), "open /dev/null")) {}

CmPipes::Opened CmPipes::open(objects::Account& account) {
    objects::Account::Claim claim = account.claim_descriptors(1);
    constexpr const char* kAction = "make an event channel";
    auto [read_end, write_end] = Pipe::for_bytes(O_NONBLOCK);
    // A user's pipes share an allowance of memory, and rsockets opens a channel per socket.
    ::fcntl(write_end.get(), F_SETPIPE_SZ, kPipeSize);
    check(::fchmod(write_end.get(), abi::kCmChannelMode & ~S_IFMT), kAction);
    const cm::ChannelId channel = channel_of(write_end);
    if (write_ends_.contains(channel))
        return open(account);  // the kernel's inode numbers have wrapped

    // A write end reports an error once the read end is closed.
    epoll_event watch{.events = EPOLLERR, .data = {.u64 = static_cast<uint64_t>(channel)}};
    check(::epoll_ctl(abandoned_.get(), EPOLL_CTL_ADD, write_end.get(), &watch), kAction);
    write_ends_[channel] = std::move(write_end);
    claims_[channel] = std::move(claim);
    return {channel, std::move(read_end)};
}

cm::ChannelId CmPipes::identify(const Fd& read_end) const {
    const cm::ChannelId channel = channel_of(read_end);
    if (!write_ends_.contains(channel)) fail(EINVAL, "the descriptor is not an event channel");
    return channel;
}

int CmPipes::tokens_in(cm::ChannelId channel) const {
    int bytes = 0;
    ::ioctl(write_ends_.at(channel).get(), FIONREAD, &bytes);
    return bytes;
}

// The write fails only if the channel is abandoned, or full and so readable.
void CmPipes::announce(cm::ChannelId channel) const {
    const int missing = std::max<int>(std::ssize(kTokens) - tokens_in(channel), 1);
    std::ignore = ::write(write_ends_.at(channel).get(), kTokens.data(), missing);
}

void CmPipes::keep_readable(cm::ChannelId channel) const {
    if (tokens_in(channel) < std::ssize(kTokens) / 2) announce(channel);
}

// A read could block, since the program controls O_NONBLOCK and may take the tokens first.
void CmPipes::make_unreadable(cm::ChannelId channel, const Fd& read_end) const {
    if (const int tokens = tokens_in(channel))
        ::splice(read_end.get(), nullptr, sink_.get(), nullptr, tokens, SPLICE_F_NONBLOCK);
}

std::optional<cm::ChannelId> CmPipes::any_abandoned() const {
    epoll_event event{};
    if (::epoll_wait(abandoned_.get(), &event, 1, 0) != 1) return std::nullopt;
    return cm::ChannelId{event.data.u64};
}

std::optional<cm::ChannelId> CmPipes::any() const {
    if (write_ends_.empty()) return std::nullopt;
    return write_ends_.begin()->first;
}

}  // namespace uroce::server
