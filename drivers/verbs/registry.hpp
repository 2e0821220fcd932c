// This process's registered ranges.
//
// Hardware pins pages, and the daemon follows addresses. So when memory is unmapped while it is
// registered, the daemon has to hear of it before anything else is mapped there.
#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <set>
#include <utility>

#include "verbs/context.hpp"

namespace uroce::verbs {

class Registry {
public:
    static Registry& get();
    // False while there is nothing to look for, and in calls that the registry itself causes.
    static bool is_watching() { return size_.load(std::memory_order_relaxed) > 0 && !inside_; }
    static void unwatched(const auto& action) {
        const bool was_inside = std::exchange(inside_, true);
        action();
        inside_ = was_inside;
    }

    void add(const ibv_mr& region);
    void remove(const ibv_mr& region);
    void remove_all(const Context& context);
    // In a forked child, whose inherited regions name its parent's memory.
    void disown_all();

    void forget(uintptr_t from, uintptr_t to);
    // For a segment of unknown size that started at `from`.
    void forget_detached(uintptr_t from);

    void lock();
    void unlock();

private:
    using Regions = std::set<std::pair<uintptr_t, const ibv_mr*>>;

    template <class Visit>
    void for_each_overlap(uintptr_t from, uintptr_t to, Visit visit);

    static inline std::atomic<size_t> size_ = 0;
    [[gnu::tls_model("initial-exec")]] static inline thread_local bool inside_ = false;

    std::mutex lock_;
    // By start, apart for each bit width of the length, which bounds how far back to look.
    std::array<Regions, 65> by_width_;
};

}  // namespace uroce::verbs
