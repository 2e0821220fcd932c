// The daemon's ends of the event channels. See abi/cm_commands.hpp.
#pragma once

#include <optional>
#include <unordered_map>

#include "base/fd.hpp"
#include "cm/host.hpp"
#include "objects/account.hpp"

namespace uroce::server {

class CmPipes {
public:
    struct Opened {
        cm::ChannelId channel;
        Fd read_end;
    };

    CmPipes();

    Opened open(objects::Account& account);
    void close(cm::ChannelId channel) {
        write_ends_.erase(channel);
        claims_.erase(channel);
    }
    // Throws EINVAL for a descriptor that is not one of these channels.
    cm::ChannelId identify(const Fd& read_end) const;

    // Makes it readable, and gives an edge-triggered epoll its edge even if it already was.
    void announce(cm::ChannelId channel) const;
    void keep_readable(cm::ChannelId channel) const;
    void make_unreadable(cm::ChannelId channel, const Fd& read_end) const;

    // Readable while there is a channel that no program holds any more.
    int descriptor() const { return abandoned_.get(); }
    std::optional<cm::ChannelId> any_abandoned() const;
    std::optional<cm::ChannelId> any() const;

private:
    int tokens_in(cm::ChannelId channel) const;

    Fd abandoned_;
    Fd sink_;
    std::unordered_map<cm::ChannelId, Fd> write_ends_;
    std::unordered_map<cm::ChannelId, objects::Account::Claim> claims_;
};

}  // namespace uroce::server
