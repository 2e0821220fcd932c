#include "verbs/registrations.hpp"

#include "base/pages.hpp"
#include "verbs/wrappers.hpp"

namespace uroce::verbs {

// Nodes are made before the lock is taken, and freed after it.
Registrations::Prepared Registrations::prepare(const ibv_mr& region,
                                               const abi::RegisterRegion& definition) {
    if (!is_pinned(definition)) return {};
    const Interval pages =
        definition.alias ? Interval() : pages_of(definition.address, definition.length);
    decltype(regions_) entries;
    entries.emplace(&region, Entry{pages});
    Prepared prepared{entries.extract(&region)};
    if (!pages.empty()) prepared.pages = decltype(pages_)::make_node(pages, &region);
    return prepared;
}

void Registrations::add(const ibv_mr& region, const abi::RegisterRegion& definition,
                        Prepared prepared, Aliases aliases) {
    if (!prepared.entry) return;
    prepared.entry.mapped().aliases = std::move(aliases);
    const bool is_readable = definition.is_anonymous && wrappers_see_protection();

    const ProcessLock lock;
    regions_.insert(std::move(prepared.entry));
    if (prepared.pages) pages_.insert(std::move(prepared.pages));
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
