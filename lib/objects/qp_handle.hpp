// One context's handle on a QP. It holds the rings, and the objects that the QP uses.
#pragma once

#include "objects/cq.hpp"
#include "objects/pd.hpp"
#include "objects/queue_pair.hpp"
#include "objects/srq.hpp"
#include "objects/xrcd.hpp"

namespace uroce::objects {

class QpHandle : public Object {
public:
    static constexpr Kind kKind = Kind::qp;
    QpHandle(Context& context, const abi::CreateQp& request);
    // Shares an XRC receive QP that exists already.
    QpHandle(Context& context, const abi::OpenQp& request);

    QueuePair& pair() const { return *pair_; }
    abi::CreateQp::Reply describe() const;
    void check_idle() override;
    void retire(abi::Destroy::Reply& reply) override;
    void abandon(EndingQps& qps) override;

private:
    void add_send_queue(Context& context, const abi::CreateQp& request);
    void add_receive_queue(Context& context, const abi::CreateQp& request);

    EventSource events_;
    std::shared_ptr<Pd> pd_;
    std::shared_ptr<Xrcd> xrcd_;
    std::shared_ptr<Cq> send_cq_;
    std::shared_ptr<Cq> receive_cq_;
    std::shared_ptr<Srq> srq_;
    ibv_qp_cap granted_{};
    SharedRing send_queue_;
    SharedRing receive_queue_;
    std::shared_ptr<QueuePair> pair_;
};

}  // namespace uroce::objects
