#include "verbs/registrations.hpp"

#include "base/pages.hpp"
#include "verbs/wrappers.hpp"

namespace uroce::verbs {

// Nodes are made before the lock is taken, and freed after it.
void Registrations::add(const ibv_mr& region, const abi::RegisterRegion& definition,
                        Aliases aliases) {
    if (!is_pinned(definition)) return;
    const Interval pages =
        definition.alias ? Interval() : pages_of(definition.address, definition.length);
    decltype(regions_) entry;
    entry.emplace(&region, Entry{pages, std::move(aliases)});
    auto node = pages_.make_node(pages, &region);
    const bool is_readable = definition.is_anonymous && wrappers_are_in_effect();

    const ProcessLock lock;
    regions_.merge(entry);
    if (!pages.empty()) pages_.insert(std::move(node));
    owner_ = ::getpid();
    ++count_;
    if (is_readable)
        readable_.add(region.lkey, definition.access & IBV_ACCESS_ZERO_BASED ? 0 : definition.iova,
                      definition.length, reinterpret_cast<const void*>(definition.address));
}

Aliases Registrations::remove(const ibv_mr& region, bool keeps_pages) {
    decltype(regions_)::node_type entry;
    decltype(pages_)::Node node;

    const ProcessLock lock;
    entry = regions_.extract(&region);
    if (!entry) return {};
    readable_.remove(region.lkey);
    if (const Interval pages = entry.mapped().pages; !pages.empty())
        node = pages_.extract(pages, &region);
    if (regions_.empty() && !keeps_pages) moved_ = {};
    --count_;
    return std::move(entry.mapped().aliases);
}

}  // namespace uroce::verbs
