// Why things failed, in words, for `uroce status` and `uroce run --explain`. Any thread may add
// one.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "abi/commands.hpp"
#include "base/pipe.hpp"
#include "base/rate_limit.hpp"

namespace uroce::objects {

// Whom an explanation concerns. The default is the device, which only its managers may see.
struct Owner {
    static constexpr uid_t kDevice = -1;
    uid_t uid = kDevice;
    pid_t pid = 0;
    uint64_t run = 0;
};

// Who is looking.
struct Viewer {
    uid_t uid = 0;
    bool manages = false;

    bool may_see(const Owner& owner) const { return manages || owner.uid == uid; }
};

class Explanations {
public:
    struct Entry {
        Time time;
        Owner owner;
        std::string text;
    };

    // Sends the explanations that concern one `uroce run` to its socket, as they come.
    class Follower {
    public:
        Follower(Explanations& all, const Viewer& viewer, uint64_t run);
        Follower(const Follower&) = delete;
        ~Follower();

        Fd take_reader() { return std::move(pipe_.reader); }
        uint64_t misuses() const { return misuses_; }
        const uint64_t run;

    private:
        friend class Explanations;
        void offer(const Owner& owner, abi::Blame blame, std::string_view text, Time now);
        void send(abi::Blame blame, std::string_view text);
        void report_skipped();

        Explanations& all_;
        Viewer viewer_;
        Pipe pipe_ = Pipe::for_messages();
        // One for each Blame, so that a flood of dropped frames cannot hide a misuse.
        RateLimit limits_[2];
        uint64_t skipped_ = 0;
        std::atomic<uint64_t> misuses_ = 0;
    };

    void add(const Owner& owner, abi::Blame blame, std::string text);
    // Oldest first.
    std::vector<Entry> recent(const Viewer& viewer) const;

private:
    static constexpr size_t kMostRecent = 64;

    mutable std::mutex lock_;
    std::map<uid_t, std::deque<Entry>> recent_by_user_;
    std::list<Follower*> followers_;
};

}  // namespace uroce::objects
