#pragma once

#include <sys/types.h>

#include <string_view>
#include <unordered_map>

#include "base/error.hpp"

namespace uroce::cm {

// Keeps each process's count of something under a limit.
class Quota {
public:
    Quota(uint32_t limit, std::string_view plural) : limit_(limit), plural_(plural) {}

    bool has_room(pid_t pid) const {
        const auto found = counts_.find(pid);
        return found == counts_.end() || found->second < limit_;
    }
    void take(pid_t pid) {
        if (!has_room(pid)) fail(ENOMEM, "the process already has {} {}", limit_, plural_);
        ++counts_[pid];
    }
    void give_back(pid_t pid) {
        if (--counts_.at(pid) == 0) counts_.erase(pid);
    }

private:
    uint32_t limit_;
    std::string_view plural_;
    std::unordered_map<pid_t, uint32_t> counts_;
};

}  // namespace uroce::cm
