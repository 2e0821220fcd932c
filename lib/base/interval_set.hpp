#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <set>
#include <tuple>

namespace uroce {

// The addresses from `from` up to, but without, `to`.
struct Interval {
    uint64_t from = 0;
    uint64_t to = 0;

    bool empty() const { return from >= to; }
    uint64_t size() const { return to - from; }
    Interval operator&(const Interval& other) const {
        return {std::max(from, other.from), std::min(to, other.to)};
    }
    // The least that holds both.
    Interval operator|(const Interval& other) const {
        if (empty() || other.empty()) return empty() ? other : *this;
        return {std::min(from, other.from), std::max(to, other.to)};
    }
};

// Finds the objects whose intervals overlap a given one. No interval may be empty.
template <class T>
class IntervalSet {
    using Entries = std::set<std::tuple<uint64_t, uint64_t, T*>>;

public:
    // Nodes are made and freed apart, for those who may not allocate while they hold a lock.
    using Node = typename Entries::node_type;
    static Node make_node(Interval interval, T* object) {
        Entries source{{interval.from, interval.to, object}};
        return source.extract(source.begin());
    }

    void insert(Node node) {
        const auto [from, to, object] = node.value();
        by_width_[width_of({from, to})].insert(std::move(node));
        widths_ |= uint64_t{1} << width_of({from, to});
    }

    Node extract(Interval interval, T* object) {
        Entries& entries = by_width_[width_of(interval)];
        Node node = entries.extract({interval.from, interval.to, object});
        if (entries.empty()) widths_ &= ~(uint64_t{1} << width_of(interval));
        return node;
    }

    // Stops at the first object for which `test` is true.
    template <class Test>
    bool any_overlap(Interval wanted, Test test) const {
        for (uint64_t left = wanted.empty() ? 0 : widths_; left != 0; left &= left - 1) {
            const unsigned width = std::countr_zero(left);
            const uint64_t earliest =
                wanted.from - std::min(wanted.from, UINT64_MAX >> (63 - width));
            const Entries& entries = by_width_[width];
            for (auto at = entries.lower_bound({earliest, 0, nullptr});
                 at != entries.end() && std::get<0>(*at) < wanted.to; ++at)
                if (std::get<1>(*at) > wanted.from && test(std::get<2>(*at))) return true;
        }
        return false;
    }

private:
    static unsigned width_of(Interval interval) { return std::bit_width(interval.size() | 1) - 1; }

    // Apart for each bit width of the size, which bounds how far back an overlap can start.
    std::array<Entries, 64> by_width_;
    uint64_t widths_ = 0;
};

}  // namespace uroce
