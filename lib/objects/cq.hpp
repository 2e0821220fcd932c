// A completion queue, which has one ring for each worker.
#pragma once

#include <optional>
#include <vector>

#include "objects/completion_channel.hpp"
#include "objects/context.hpp"
#include "transport/completions.hpp"

namespace uroce::objects {

class Cq : public Object {
public:
    static constexpr Kind kKind = Kind::cq;
    Cq(Context& context, const abi::CreateCq& request);

    void resize(uint32_t entries);
    abi::CreateCq::Reply describe() const;
    transport::CompletionQueue& queue() { return queue_; }
    void retire(abi::Destroy::Reply& reply) override;

private:
    using Depth = transport::CompletionQueue::Depth;

    Depth grant(uint32_t entries) const;
    std::vector<SharedRing> make_rings(Depth depth) const;

    Context& context_;
    const std::shared_ptr<CompletionChannel> channel_;
    EventSource async_events_;
    std::optional<EventSource> completion_events_;
    Depth depth_;
    std::vector<SharedRing> rings_;
    Arena::Block header_;
    transport::CompletionQueue queue_;
};

}  // namespace uroce::objects
