// Counts the descriptors and objects that one client holds, so that none can take them all. Each
// process of a user who manages the daemon has an account. Any other user's processes share one.
#pragma once

#include <sys/socket.h>

#include <map>
#include <memory>
#include <string_view>
#include <utility>

namespace uroce::objects {

class Account : public std::enable_shared_from_this<Account> {
public:
    // Adds to one of the counts for as long as it exists.
    class Claim {
    public:
        Claim() = default;
        Claim(std::shared_ptr<size_t> count, size_t amount)
            : count_(std::move(count)), amount_(amount) {
            *count_ += amount_;
        }
        Claim(Claim&&) = default;
        Claim& operator=(Claim&& other) noexcept {
            std::swap(count_, other.count_);
            std::swap(amount_, other.amount_);
            return *this;
        }
        ~Claim() {
            if (count_) *count_ -= amount_;
        }

    private:
        std::shared_ptr<size_t> count_;
        size_t amount_ = 0;
    };

    // `holder` is "process" or "user", for messages.
    explicit Account(std::string_view holder) : holder_(holder) {}

    // Fails with EMFILE if the account would have more than half of what the daemon may open.
    Claim claim_descriptors(size_t amount);
    // Fails with ENOMEM if it has `limit` objects of this name.
    void check_room(std::string_view name, size_t limit);
    Claim claim_object(std::string_view name) { return {{shared_from_this(), &objects_[name]}, 1}; }

private:
    std::string_view holder_;
    size_t descriptors_ = 0;
    std::map<std::string_view, size_t> objects_;
};

class Accounts {
public:
    std::shared_ptr<Account> of(const ucred& peer, bool manages);

private:
    std::map<std::pair<uid_t, pid_t>, std::weak_ptr<Account>> accounts_;
};

}  // namespace uroce::objects
