// A shared receive queue, plain or XRC.
#pragma once

#include "objects/cq.hpp"
#include "objects/pd.hpp"
#include "objects/xrcd.hpp"
#include "transport/receive_queue.hpp"

namespace uroce::objects {

class Srq : public Object {
public:
    static constexpr Kind kKind = Kind::srq;
    Srq(Context& context, const abi::CreateSrq& request);

    // With an empty mask, a query.
    abi::CreateSrq::Reply modify(uint32_t mask, const ibv_srq_attr& wanted);
    transport::ReceiveQueue& queue() { return queue_; }
    void retire(abi::Destroy::Reply& reply) override;
    void abandon(EndingQps& qps) override;

    const std::shared_ptr<Xrcd> xrcd;
    // Owns this queue, and every QP that takes receives from it.
    const unsigned worker;

private:
    ibv_srq_attr grant(const ibv_srq_attr& asked) const;
    SharedRing make_ring(uint32_t entries) const;

    Context& context_;
    const std::shared_ptr<Pd> pd_;
    const std::shared_ptr<Cq> cq_;
    ibv_srq_attr size_;
    EventSource async_events_;
    SharedRing ring_;
    transport::ReceiveQueue queue_;
};

}  // namespace uroce::objects
