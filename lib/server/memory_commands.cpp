// Protection domains, memory regions and windows, and device memory.
#include "base/pages.hpp"
#include "objects/mr.hpp"
#include "objects/mw.hpp"
#include "server/session.hpp"

namespace uroce::server {
namespace {

objects::Registrant registrant_of(Call& call) {
    return {call.memory(), call.session.owner(), call.take_descriptor()};
}

}  // namespace

abi::Created handle(Call& call, const abi::AllocPd& /*request*/) {
    return {call.context().create<objects::Pd>().handle};
}

abi::Keyed handle(Call& call, const abi::RegisterRegion& request) {
    const auto& mr = call.context().create<objects::Mr>(request, registrant_of(call));
    return {mr.handle, mr.key};
}

abi::Empty handle(Call& call, const abi::ReregisterRegion& request) {
    call.context().get<objects::Mr>(request.region)->reregister(request, registrant_of(call));
    return {};
}

abi::Empty handle(Call& call, const abi::AliasRegion& request) {
    call.context().get<objects::Mr>(request.region)->alias(request.pages, request.alias);
    return {};
}

abi::BeginChange::Reply handle(Call& call, const abi::BeginChange& request) {
    const objects::ClientMemory& memory = *call.memory();
    const Interval pages{page_start(request.pages.from), page_start(request.pages.to)};
    if (pages.empty()) fail(EINVAL, "the change has no pages");
    return {memory.pins().begin_change(memory.status(), pages, request.discards)};
}

abi::Empty handle(Call& call, const abi::YieldUserfaults& request) {
    call.memory()->pins().yield_userfaults(request.pages);
    return {};
}

abi::Scatter::Reply handle(Call& call, const abi::Scatter& request) {
    return objects::scatter(call.context(), *call.memory(), request);
}

abi::Locate::Reply handle(Call& call, const abi::Locate& request) {
    return {objects::locate(call.context(), request)};
}

abi::Keyed handle(Call& call, const abi::AllocWindow& request) {
    const auto& mw = call.context().create<objects::Mw>(request);
    return {mw.handle, mw.key};
}

abi::AllocDeviceMemory::Reply handle(Call& call, const abi::AllocDeviceMemory& request) {
    const auto& memory = call.context().create<objects::DeviceMemory>(request.length);
    return {memory.handle, memory.block.location()};
}

}  // namespace uroce::server
