#include "objects/ah.hpp"

#include <random>

#include "objects/unresolved.hpp"

namespace uroce::objects {
namespace {

// Hardware copies an address into the work request, so a program may destroy its handle as soon as
// it has posted. Ours stays in the table for this long, for the sends that are still queued.
constexpr Duration kAhGracePeriod = std::chrono::seconds(1);

}  // namespace

Ah::Ah(Context& context, const abi::CreateAh& request)
    : Object(kKind), device_(context.device), pd_(context.get<Pd>(request.pd)) {
    static std::minstd_rand random(std::random_device{}());
    addressing::Path path = device_.resolve(request.attributes, 0xc000 | random());
    if (path.next_hop->target == 0) throw Unresolved{path};

    auto& table = device_.tables().address_handles;
    entry_ = std::make_shared<transport::AddressHandle>(transport::AddressHandle{
        table.next_number(), pd_->id, std::move(path), context.account.get()});
    table.insert(*entry_);
}

void Ah::retire(abi::Destroy::Reply& /*reply*/) {
    device_.services.loop.after(kAhGracePeriod, [&device = device_, entry = entry_] {
        device.tables().address_handles.erase(entry->number);
        device.services.await_workers();
    });
}

void Ah::abandon(EndingQps& /*qps*/) { device_.tables().address_handles.erase(entry_->number); }

}  // namespace uroce::objects
