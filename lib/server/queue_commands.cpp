// Completion channels, CQs, SRQs and XRC domains.
#include "objects/cq.hpp"
#include "objects/srq.hpp"
#include "objects/xrcd.hpp"
#include "server/commands.hpp"

namespace uroce::server {

abi::Created handle(Call& call, const abi::CreateChannel& /*request*/) {
    const auto& channel = call.context().create<objects::CompletionChannel>();
    call.lent.push_back(channel.events.program_end());
    return {channel.handle};
}

abi::CreateCq::Reply handle(Call& call, const abi::CreateCq& request) {
    return call.context().create<objects::Cq>(request).describe();
}

abi::CreateCq::Reply handle(Call& call, const abi::ResizeCq& request) {
    const auto cq = call.context().get<objects::Cq>(request.cq);
    cq->resize(request.entries);
    return cq->describe();
}

abi::CreateSrq::Reply handle(Call& call, const abi::CreateSrq& request) {
    return call.context().create<objects::Srq>(request).modify(0, {});
}

abi::CreateSrq::Reply handle(Call& call, const abi::ModifySrq& request) {
    return call.context().get<objects::Srq>(request.srq)->modify(request.mask, request.attributes);
}

abi::Created handle(Call& call, const abi::OpenXrcd& request) {
    return {
        call.context().create<objects::Xrcd>(call.take_descriptor(), request.open_flags).handle};
}

}  // namespace uroce::server
