#include "objects/cq.hpp"

#include <algorithm>

#include "base/best_effort.hpp"
#include "objects/queue_sizes.hpp"

namespace uroce::objects {
namespace {

std::vector<abi::Ring> views_of(const std::vector<SharedRing>& rings) {
    std::vector<abi::Ring> views;
    std::ranges::transform(rings, std::back_inserter(views), &SharedRing::view);
    return views;
}

}  // namespace

Cq::Cq(Context& context, const abi::CreateCq& request)
    : Object(kKind),
      context_(context),
      channel_(context.get_if_set<CompletionChannel>(request.channel)),
      async_events_(context.async_events, request.cookie),
      depth_(grant(request.entries)),
      rings_(make_rings(depth_)),
      header_(context.arena, sizeof(abi::CqHeader)),
      queue_(*reinterpret_cast<abi::CqHeader*>(header_.data()), views_of(rings_), depth_,
             channel_ ? [this] { best_effort([&] { completion_events_->post(0); }); }
                      : std::function<void()>(),
             async_events_.raiser(), [&context](abi::Blame blame, std::string text) {
                 context.device.services.explanations.add(context.owner, blame, std::move(text));
             }) {
    if (channel_) completion_events_.emplace(channel_->events, request.cookie);
}

Cq::Depth Cq::grant(uint32_t entries) const {
    const abi::Capabilities limits = context_.device.limits();
    if (entries == 0) fail(EINVAL, "cqe is 0");
    check_at_most("cqe", entries, "max_cqe", limits.max_cqe);
    return {entries, grant_cq_entries(entries, limits)};
}

std::vector<SharedRing> Cq::make_rings(Depth depth) const {
    std::vector<SharedRing> rings;
    while (rings.size() < context_.device.services.workers.size())
        rings.emplace_back(context_.arena, cq_ring_slots(depth.granted), sizeof(abi::Cqe));
    return rings;
}

void Cq::resize(uint32_t entries) {
    const Depth depth = grant(entries);
    std::vector<SharedRing> rings = make_rings(depth);
    uint32_t most_unpolled = 0;
    // Swaps one worker's ring, unless its entries would not fit.
    const auto move = [&](unsigned worker, Depth to) {
        bool fits = false;
        context_.device.on_worker(worker, [&](transport::Engine&) {
            const uint32_t unpolled = queue_.unpolled(worker);
            most_unpolled = std::max(most_unpolled, unpolled);
            fits = unpolled <= to.granted;
            if (!fits) return;
            queue_.move_to(worker, rings[worker].view(), to);
            std::swap(rings[worker], rings_[worker]);
        });
        return fits;
    };
    for (unsigned worker = 0; worker < rings.size(); ++worker) {
        if (move(worker, depth)) continue;
        // Only shrinking fails, so what has moved fits where it came from.
        for (unsigned earlier = 0; earlier < worker; ++earlier) move(earlier, depth_);
        fail(EINVAL, "cqe is {}, but {} completions wait to be polled", entries, most_unpolled);
    }
    depth_ = depth;
    if (most_unpolled > entries)
        context_.device.services.explanations.add(
            context_.owner, abi::Blame::program,
            fmt::format("ibv_resize_cq: {} completions wait, more than the {} that were asked for",
                        most_unpolled, entries));
}

abi::CreateCq::Reply Cq::describe() const {
    abi::CreateCq::Reply reply{handle, depth_.granted, {header_.location()}};
    std::ranges::transform(rings_, reply.layout.rings, &SharedRing::layout);
    return reply;
}

void Cq::retire(abi::Destroy::Reply& reply) {
    reply.async_events = async_events_.close();
    if (completion_events_) reply.completion_events = completion_events_->close();
}

}  // namespace uroce::objects
