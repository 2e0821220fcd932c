// QPs and address handles.
#include "objects/ah.hpp"
#include "objects/qp_handle.hpp"
#include "server/commands.hpp"

namespace uroce::server {
namespace {

objects::QueuePair& pair_of(Call& call, abi::Handle handle) {
    return call.context().get<objects::QpHandle>(handle)->pair();
}

}  // namespace

abi::CreateQp::Reply handle(Call& call, const abi::CreateQp& request) {
    return call.context().create<objects::QpHandle>(request).describe();
}

abi::Created handle(Call& call, const abi::OpenQp& request) {
    return {call.context().create<objects::QpHandle>(request).handle};
}

abi::ModifyQp::Reply handle(Call& call, const abi::ModifyQp& request) {
    return pair_of(call, request.qp).modify(request.attributes, request.mask);
}

ibv_qp_attr handle(Call& call, const abi::QueryQp& request) {
    return pair_of(call, request.qp).query();
}

abi::Empty handle(Call& call, const abi::ChangeMembership& request) {
    objects::QueuePair& pair = pair_of(call, request.qp);
    const auto group = wire::Gid::from_bytes(request.group.raw);
    request.attach ? pair.attach(group) : pair.detach(group);
    return {};
}

abi::Keyed handle(Call& call, const abi::CreateAh& request) {
    const auto& ah = call.context().create<objects::Ah>(request);
    return {ah.handle, ah.number()};
}

}  // namespace uroce::server
