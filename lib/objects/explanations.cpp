#include "objects/explanations.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <utility>

#include "base/error.hpp"
#include "base/text.hpp"

namespace uroce::objects {

using namespace std::chrono_literals;

Explanations::Follower::Follower(Explanations& all, const Viewer& viewer, uint64_t run)
    : run(run), all_(all), viewer_(viewer), limits_{{100, 50ms}, {100, 50ms}} {
    const std::scoped_lock lock(all.lock_);
    all.followers_.push_back(this);
}

Explanations::Follower::~Follower() {
    const std::scoped_lock lock(all_.lock_);
    all_.followers_.remove(this);
    report_skipped();
}

void Explanations::Follower::offer(const Owner& owner, abi::Blame blame, std::string_view text,
                                   Time now) {
    if (!viewer_.may_see(owner) || (owner.uid != Owner::kDevice && owner.run != run)) return;
    misuses_ += blame == abi::Blame::program;
    if (!limits_[static_cast<size_t>(blame)].admit(now)) {
        ++skipped_;
        return;
    }
    report_skipped();
    send(blame, text);
}

void Explanations::Follower::report_skipped() {
    if (const uint64_t count = std::exchange(skipped_, 0))
        send(abi::Blame::elsewhere, fmt::format("({} more came too fast to show)", count));
}

void Explanations::Follower::send(abi::Blame blame, std::string_view text) {
    const std::string message = static_cast<char>(blame) + std::string(text);
    if (::send(pipe_.writer.get(), message.data(), message.size(), MSG_DONTWAIT | MSG_NOSIGNAL) < 0)
        ++skipped_;
}

void Explanations::add(const Owner& owner, abi::Blame blame, std::string text) {
    text = printable(text);
    const Time now = Clock::now();
    const std::scoped_lock lock(lock_);
    for (Follower* follower : followers_) follower->offer(owner, blame, text, now);
    std::deque<Entry>& recent = recent_by_user_[owner.uid];
    if (recent.size() == kMostRecent) recent.pop_front();
    recent.push_back({now, owner, std::move(text)});
}

std::vector<Explanations::Entry> Explanations::recent(const Viewer& viewer) const {
    const std::scoped_lock lock(lock_);
    std::vector<Entry> entries;
    for (const auto& [uid, recent] : recent_by_user_)
        if (viewer.may_see({uid})) entries.insert(entries.end(), recent.begin(), recent.end());
    std::ranges::stable_sort(entries, {}, &Entry::time);
    return entries;
}

}  // namespace uroce::objects
