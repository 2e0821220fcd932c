#include "objects/mr.hpp"

#include "abi/flush.hpp"

namespace uroce::objects {
namespace {

constexpr uint32_t kKnownAccess =
    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
    IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_MW_BIND | IBV_ACCESS_ZERO_BASED | IBV_ACCESS_ON_DEMAND |
    IBV_ACCESS_HUGETLB | abi::kAccessFlushGlobal;

void check_region(const abi::RegisterRegion& request, uint32_t access, uint64_t most) {
    // Soft-RoCE, too, refuses this for all but persistent memory.
    if (access & abi::kAccessFlushPersistent)
        fail(EINVAL, "IBV_ACCESS_FLUSH_PERSISTENT: the device cannot make any memory persistent");
    if (access & ~kKnownAccess)
        fail(EINVAL, "access has unknown bits {:#x}", access & ~kKnownAccess);
    if ((access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) &&
        !(access & IBV_ACCESS_LOCAL_WRITE))
        fail(EINVAL, "remote write or atomic access needs IBV_ACCESS_LOCAL_WRITE as well");
    // As in Linux, a length of 0 fails only if it leaves no page to pin. An unaligned address still
    // spans one, and device memory needs none.
    if (request.length == 0 && (request.device_memory || request.address % ::getpagesize() != 0))
        return;
    if (request.length == 0) fail(EINVAL, "the length is 0");
    check_at_most("the length", request.length, "max_mr_size", most);
    if (request.length - 1 > ~request.address || request.length - 1 > ~request.iova)
        fail(EINVAL, "{} bytes at {:#x} run past the end of the address space", request.length,
             request.address);
}

}  // namespace

Mr::Mr(Context& context, const abi::RegisterRegion& request, const Registrant& registrant)
    : KeyOwner(kKind, context) {
    define(request, registrant, false);
}

void Mr::reregister(const abi::ReregisterRegion& request, const Registrant& registrant) {
    define(request.attributes, registrant, request.same_pages);
}

// Gives the region a new entry in the key table and, unless it keeps its pages, a new backing.
void Mr::define(const abi::RegisterRegion& request, const Registrant& registrant, bool same_pages) {
    const uint32_t access = request.access & ~IBV_ACCESS_OPTIONAL_RANGE;
    check_region(request, access, context_.device.limits().max_mr_size);
    auto pd = context_.get<Pd>(request.pd);
    if (same_pages && (request.length != backing_->length ||
                       (access & IBV_ACCESS_LOCAL_WRITE & ~backing_->access)))
        fail(EINVAL, "a new length, or the right to write, needs new pages");
    auto backing =
        same_pages ? backing_ : std::make_shared<Backing>(context_, request, key, registrant);
    const uint64_t end = backing->start.value + request.length;
    auto entry = std::make_unique<transport::Key>(
        transport::KeyKind::region, pd->id,
        transport::Grant{.start = backing->start,
                         .iova = access & IBV_ACCESS_ZERO_BASED ? 0 : request.iova,
                         .length = request.length,
                         .access = access,
                         .key = key,
                         .scatters_to_cqe = backing->is_anonymous &&
                                            end >> abi::ScatterTarget::kAddressBits == 0});
    if (entry_) check_idle();
    keys().insert(*entry);
    if (entry_) context_.device.services.await_workers();
    entry_ = std::move(entry);
    pd_ = std::move(pd);
    backing_ = std::move(backing);
    if (backing_->pin) backing_->pin->publish_state();
}

void Mr::alias(Interval pages, uint64_t alias) {
    std::optional<dma::Pin>& pin = backing_->pin;
    if (!pin || pages.size() > ~alias || !pin->move(pages, alias))
        fail(EINVAL, "those pages of the region can have no alias");
}

void Mr::check_idle() {
    if (!entry_->close()) fail(EBUSY, "a memory window is still bound to MR {:#x}", key);
}

abi::Scatter::Reply scatter(const Context& context, const ClientMemory& memory,
                            const abi::Scatter& request) {
    const transport::Key* key = context.device.tables().keys.find(request.target.region);
    // It had lost all its pages when it was deregistered.
    if (!key || key->is_window()) return {};
    const transport::Grant& grant = key->grant();
    const uint64_t offset = request.target.address - grant.start.value;
    std::array payload = std::to_array(request.payload);
    if (!grant.start.pin || !grant.start.pin->belongs_to(memory.status())) return {};
    if (!key->scatters_to_cqe() || offset > grant.length || request.length > grant.length - offset)
        return {.is_elsewhere = true};
    if (request.length <= payload.size())
        grant.start.pin->transfer(dma::Direction::write, request.target.address,
                                  std::span(payload).first(request.length));
    return {};
}

uint64_t locate(const Context& context, const abi::Locate& request) {
    const ibv_sge& range = request.range;
    const transport::Translation found = context.device.tables().keys.translate(
        {context.get<Pd>(request.pd)->id}, range.lkey, range.addr, range.length,
        request.for_writing ? IBV_ACCESS_LOCAL_WRITE : 0);
    if (!found)
        fail(EFAULT, "lkey {:#x} does not give this PD that access to {} bytes at {:#x}",
             range.lkey, range.length, range.addr);
    if (!found.on_demand) fail(EINVAL, "MR {:#x} lacks IBV_ACCESS_ON_DEMAND", range.lkey);
    return found.address.value;
}

}  // namespace uroce::objects
