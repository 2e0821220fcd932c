// The parts of a region whose memory was unmapped while it was registered. Something else may be
// mapped there by now, so nothing may touch them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace uroce::memory {

class DeadRanges {
public:
    static constexpr size_t kMost = 1024;

    // Past kMost ranges, the smallest gap between two of them dies too.
    void add(uint64_t from, uint64_t to) {
        const auto first = std::ranges::lower_bound(ranges_, from, {}, &Range::to);
        const auto last = std::ranges::upper_bound(ranges_, to, {}, &Range::from);
        if (first != last) {
            from = std::min(from, first->from);
            to = std::max(to, last[-1].to);
        }
        ranges_.insert(ranges_.erase(first, last), {from, to});
        if (ranges_.size() <= kMost) return;

        const auto gap_after = [](const Range* range) { return range[1].from - range->to; };
        const Range* closest = ranges_.data();
        for (const Range* range = closest; range != &ranges_.back(); ++range)
            if (gap_after(range) < gap_after(closest)) closest = range;
        add(closest->to, closest[1].from);
    }

    bool touch(uint64_t address, uint64_t length) const {
        const auto next = std::ranges::upper_bound(ranges_, address, {}, &Range::to);
        return length > 0 && next != ranges_.end() && next->from <= address + (length - 1);
    }

private:
    struct Range {
        uint64_t from;
        uint64_t to;
    };
    std::vector<Range> ranges_;  // in order, and apart
};

}  // namespace uroce::memory
