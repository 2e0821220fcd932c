#include "verbs/registry.hpp"

#include <algorithm>
#include <bit>

#include "verbs/cq.hpp"

namespace uroce::verbs {
namespace {

uintptr_t start_of(const ibv_mr& region) { return reinterpret_cast<uintptr_t>(region.addr); }

void forget_part(const ibv_mr& region, uintptr_t from, uintptr_t to) {
    Context& context = Context::of(region.context);
    from = std::max(from, start_of(region));
    to = std::min(to, start_of(region) + region.length);
    const int saved_errno = errno;
    context.readable.remove(region.lkey);
    status_of([&] { context.call(abi::ForgetMemory{region.handle, from, to - from}); });
    errno = saved_errno;
}

}  // namespace

Registry& Registry::get() {
    static auto* registry = new Registry;  // outlives the program's destructors
    return *registry;
}

void Registry::lock() {
    inside_ = true;
    lock_.lock();
}

void Registry::unlock() {
    lock_.unlock();
    inside_ = false;
}

void Registry::add(const ibv_mr& region) {
    const std::scoped_lock guard(*this);
    by_width_[std::bit_width(region.length)].emplace(start_of(region), &region);
    ++size_;
}

void Registry::remove(const ibv_mr& region) {
    const std::scoped_lock guard(*this);
    size_ -= by_width_[std::bit_width(region.length)].erase({start_of(region), &region});
}

void Registry::remove_all(const Context& context) {
    const std::scoped_lock guard(*this);
    for (Regions& regions : by_width_)
        size_ -= std::erase_if(
            regions, [&](const auto& entry) { return entry.second->context == &context.context; });
}

void Registry::disown_all() {
    const std::scoped_lock guard(*this);
    for (Regions& regions : by_width_) {
        for (const auto& [start, region] : regions)
            Context::of(region->context).readable.remove(region->lkey);
        regions.clear();
    }
    size_ = 0;
}

template <class Visit>
void Registry::for_each_overlap(uintptr_t from, uintptr_t to, Visit visit) {
    const std::scoped_lock guard(*this);
    for (unsigned width = 1; width < by_width_.size(); ++width) {
        const Regions& regions = by_width_[width];
        const uintptr_t longest = UINTPTR_MAX >> (64 - width);
        for (auto at = regions.lower_bound({from - std::min(from, longest), nullptr});
             at != regions.end() && at->first < to; ++at)
            if (at->first + at->second->length > from) visit(*at->second);
    }
}

void Registry::forget(uintptr_t from, uintptr_t to) {
    if (from < to)
        for_each_overlap(from, to, [&](const ibv_mr& region) { forget_part(region, from, to); });
}

void Registry::forget_detached(uintptr_t from) {
    const uintptr_t page_size = ::getpagesize();
    for_each_overlap(from, UINTPTR_MAX, [&](const ibv_mr& region) {
        unsigned char resident = 0;
        void* page = reinterpret_cast<void*>(std::max(from, start_of(region)) & -page_size);
        if (::mincore(page, 1, &resident) != 0) forget_part(region, from, UINTPTR_MAX);
    });
}

}  // namespace uroce::verbs
