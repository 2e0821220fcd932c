#include "objects/account.hpp"

#include <unistd.h>

#include "base/error.hpp"

namespace uroce::objects {

Account::Claim Account::claim_descriptors(size_t amount) {
    const size_t share = ::sysconf(_SC_OPEN_MAX) / 2;
    if (descriptors_ + amount > share)
        fail(EMFILE, "this {} already takes {} of the daemon's descriptors; its share is {}",
             holder_, descriptors_, share);
    return {{shared_from_this(), &descriptors_}, amount};
}

void Account::check_room(std::string_view name, size_t limit) {
    if (objects_[name] >= limit)
        fail(ENOMEM, "this {} already has {} {}s, which is its limit", holder_, limit, name);
}

std::shared_ptr<Account> Accounts::of(const ucred& peer, bool manages) {
    const auto open = [&] { return std::make_shared<Account>(manages ? "process" : "user"); };
    // Processes outside our PID namespace cannot be told apart.
    if (manages && peer.pid == 0) return open();
    std::erase_if(accounts_, [](const auto& entry) { return entry.second.expired(); });
    std::weak_ptr<Account>& known = accounts_[{peer.uid, manages ? peer.pid : 0}];
    auto account = known.expired() ? open() : known.lock();
    known = account;
    return account;
}

}  // namespace uroce::objects
