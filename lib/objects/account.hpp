// What one party holds of the things that all clients share. A party is one process of a user who
// manages the daemon, or all the processes of any other user.
#pragma once

#include <sys/socket.h>

#include <map>
#include <memory>
#include <string_view>
#include <utility>

namespace uroce::objects {

class Account : public std::enable_shared_from_this<Account> {
public:
    // Counts for as long as it exists.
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

    explicit Account(std::string_view party) : party_(party) {}

    // Throws if the party would have more than half of those that the daemon may open.
    Claim claim_descriptors(size_t amount);
    // Throws if it has `limit` objects of this name.
    void check_room(std::string_view name, size_t limit);
    Claim claim_object(std::string_view name) { return {{shared_from_this(), &objects_[name]}, 1}; }

private:
    std::string_view party_;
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
