// Completion channels, CQs, SRQs and XRC domains.
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>

#include "base/best_effort.hpp"
#include "control/commands.hpp"
#include "control/objects.hpp"
#include "control/queue_sizes.hpp"

namespace uroce::control {
namespace {

std::vector<abi::Ring> views_of(const std::vector<SharedRing>& rings) {
    std::vector<abi::Ring> views;
    std::ranges::transform(rings, std::back_inserter(views), &SharedRing::view);
    return views;
}

transport::RaiseEvent raise_on(EventSource& source) {
    return [&source](ibv_event_type event) { best_effort([&] { source.post(event); }); };
}

std::shared_ptr<XrcDomain> open_domain(Context& context, Fd file, int flags) {
    if (!file) {
        if (flags != O_CREAT) fail(EINVAL, "without a file, oflags must be O_CREAT");
        return std::make_shared<XrcDomain>(XrcDomain{context.next_worker()});
    }
    struct stat status{};
    check(::fstat(file.get(), &status), "look at the file");
    auto& domains = context.device.xrc_domains;
    std::erase_if(domains, [](const auto& entry) { return entry.second.expired(); });
    std::weak_ptr<XrcDomain>& named = domains[{status.st_dev, status.st_ino}];
    if (auto domain = named.lock()) {
        if (flags & O_EXCL) fail(EINVAL, "O_EXCL is set, and the file has a domain already");
        return domain;
    }
    if (!(flags & O_CREAT)) fail(EAGAIN, "the file has no domain, and O_CREAT is not set");
    auto domain = std::make_shared<XrcDomain>(XrcDomain{context.next_worker(), std::move(file)});
    named = domain;
    return domain;
}

}  // namespace

void check_at_most(std::string_view name, uint64_t value, std::string_view limit_name,
                   uint64_t limit) {
    if (value > limit) fail(EINVAL, "{} is {}, above {} {}", name, value, limit_name, limit);
}

Cq::Cq(Context& context, const abi::CreateCq& request)
    : Object(kKind),
      context_(context),
      channel_(context.get_if_set<Channel>(request.channel)),
      async_events_(context.async_events, request.cookie),
      depth_(grant(request.entries)),
      rings_(make_rings(depth_)),
      header_(context.arena, sizeof(abi::CqHeader)),
      queue_(*reinterpret_cast<abi::CqHeader*>(header_.data()), views_of(rings_), depth_,
             channel_ ? [this] { best_effort([&] { completion_events_->post(0); }); }
                      : std::function<void()>(),
             raise_on(async_events_), [&context](abi::Blame blame, std::string text) {
                 context.device.services.explanations.add(context.owner, blame, std::move(text));
             }) {
    if (channel_) completion_events_.emplace(channel_->events, request.cookie);
}

Cq::Depth Cq::grant(uint32_t entries) const {
    const fault::Limits limits = context_.device.limits();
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

abi::CreateCq::Reply Cq::describe(abi::Handle handle) const {
    abi::CreateCq::Reply reply{handle, depth_.granted, {header_.location()}};
    std::ranges::transform(rings_, reply.layout.rings, &SharedRing::layout);
    return reply;
}

void Cq::retire(abi::Destroy::Reply& reply) {
    reply.async_events = async_events_.close();
    if (completion_events_) reply.completion_events = completion_events_->close();
}

Srq::Srq(Context& context, const abi::CreateSrq& request)
    : Object(kKind),
      xrcd(context.get_if_set<Xrcd>(request.xrcd)),
      worker(xrcd ? xrcd->domain->worker : context.next_worker()),
      context_(context),
      pd_(context.get<Pd>(request.pd)),
      cq_(xrcd ? context.get<Cq>(request.cq) : nullptr),
      size_(grant(request.attributes)),
      async_events_(context.async_events, request.cookie),
      ring_(make_ring(size_.max_wr)),
      queue_(ring_.view(), pd_->id) {
    queue_.raise = raise_on(async_events_);
    if (!xrcd) return;
    queue_.xrc_domain = xrcd->domain.get();
    queue_.xrc_cq = &cq_->queue();
    queue_.number = context.device.tables().srqs.next_number();
    context.device.tables().srqs.insert(queue_);
}

ibv_srq_attr Srq::grant(const ibv_srq_attr& asked) const {
    const fault::Limits limits = context_.device.limits();
    if (asked.max_wr == 0) fail(EINVAL, "max_wr is 0");
    check_at_most("max_wr", asked.max_wr, "max_srq_wr", limits.max_srq_wr);
    check_at_most("max_sge", asked.max_sge, "max_srq_sge", limits.max_sge);
    return grant_srq(asked, limits);
}

SharedRing Srq::make_ring(uint32_t entries) const {
    return {context_.arena, entries, receive_stride(size_.max_sge)};
}

abi::CreateSrq::Reply Srq::modify(abi::Handle handle, uint32_t mask, const ibv_srq_attr& wanted) {
    if (mask & ~(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT)) fail(EINVAL, "mask {:#x} is unknown", mask);
    const uint32_t size = mask & IBV_SRQ_MAX_WR ? grant({wanted.max_wr}).max_wr : size_.max_wr;
    SharedRing resized = mask & IBV_SRQ_MAX_WR ? make_ring(size) : SharedRing();
    uint32_t limit = 0;
    context_.device.on_worker(worker, [&](transport::Engine&) {
        limit = mask & IBV_SRQ_LIMIT ? wanted.srq_limit : queue_.limit;
        check_at_most("srq_limit", limit, "max_wr", size);
        if (mask & IBV_SRQ_MAX_WR) {
            check_at_most("the number posted", queue_.waiting(), "the new max_wr", wanted.max_wr);
            queue_.move_to(resized.view());
            std::swap(ring_, resized);
        }
        queue_.limit = limit;
    });
    size_.max_wr = size;
    return {handle, queue_.number, {size, size_.max_sge, limit}, ring_.layout};
}

void Srq::retire(abi::Destroy::Reply& reply) {
    if (xrcd) {
        context_.device.tables().srqs.erase(queue_.number);
        context_.device.services.await_workers();
    }
    reply.async_events = async_events_.close();
}

void Srq::abandon(EndingQps& /*qps*/) {
    if (xrcd) context_.device.tables().srqs.erase(queue_.number);
}

abi::Created handle(Call& call, const abi::CreateChannel& /*request*/) {
    Context& context = call.context();
    context.check_room(Kind::channel);
    const auto channel = std::make_shared<Channel>(context);
    call.lent.push_back(channel->events.program_end());
    return {context.add(channel)};
}

abi::CreateCq::Reply handle(Call& call, const abi::CreateCq& request) {
    Context& context = call.context();
    context.check_room(Kind::cq);
    const auto cq = std::make_shared<Cq>(context, request);
    return cq->describe(context.add(cq));
}

abi::CreateCq::Reply handle(Call& call, const abi::ResizeCq& request) {
    const auto cq = call.context().get<Cq>(request.cq);
    cq->resize(request.entries);
    return cq->describe(request.cq);
}

abi::CreateSrq::Reply handle(Call& call, const abi::CreateSrq& request) {
    Context& context = call.context();
    context.check_room(Kind::srq);
    const auto srq = std::make_shared<Srq>(context, request);
    return srq->modify(context.add(srq), 0, {});
}

abi::CreateSrq::Reply handle(Call& call, const abi::ModifySrq& request) {
    return call.context()
        .get<Srq>(request.srq)
        ->modify(request.srq, request.mask, request.attributes);
}

abi::Created handle(Call& call, const abi::OpenXrcd& request) {
    Context& context = call.context();
    context.check_room(Kind::xrcd);
    const auto xrcd =
        std::make_shared<Xrcd>(open_domain(context, call.take_descriptor(), request.open_flags));
    if (xrcd->domain->file) xrcd->descriptor = context.account->claim_descriptors(1);
    return {context.add(xrcd)};
}

}  // namespace uroce::control
