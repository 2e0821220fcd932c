// The objects that other objects refer to.
#pragma once

#include "control/context.hpp"
#include "transport/completions.hpp"
#include "transport/receive_queue.hpp"

namespace uroce::control {

struct Pd : Object {
    static constexpr Kind kKind = Kind::pd;
    explicit Pd(transport::PdId id) : Object(kKind), id(id) {}

    const transport::PdId id;
};

// Shared by every context that opens the same file. All that it holds is on one worker.
struct XrcDomain {
    unsigned worker = 0;
    Fd file;  // keeps the inode's number from being reused
    std::map<uint32_t, std::weak_ptr<QueuePair>> qps;
};

struct Xrcd : Object {
    static constexpr Kind kKind = Kind::xrcd;
    explicit Xrcd(std::shared_ptr<XrcDomain> domain) : Object(kKind), domain(std::move(domain)) {}

    const std::shared_ptr<XrcDomain> domain;
    Account::Claim descriptor;
};

struct Channel : Object {
    static constexpr Kind kKind = Kind::channel;
    explicit Channel(Context& context)
        : Object(kKind),
          descriptors(context.account->claim_descriptors(EventChannel::kDescriptors)),
          events(context.device.services.loop) {}

    const Account::Claim descriptors;
    EventChannel events;
};

class Cq : public Object {
public:
    static constexpr Kind kKind = Kind::cq;
    Cq(Context& context, const abi::CreateCq& request);

    void resize(uint32_t entries);
    abi::CreateCq::Reply describe(abi::Handle handle) const;
    transport::CompletionQueue& queue() { return queue_; }
    void retire(abi::Destroy::Reply& reply) override;

private:
    using Depth = transport::CompletionQueue::Depth;

    Depth grant(uint32_t entries) const;
    std::vector<SharedRing> make_rings(Depth depth) const;

    Context& context_;
    const std::shared_ptr<Channel> channel_;
    EventSource async_events_;
    std::optional<EventSource> completion_events_;
    Depth depth_;
    std::vector<SharedRing> rings_;
    Arena::Block header_;
    transport::CompletionQueue queue_;
};

class Srq : public Object {
public:
    static constexpr Kind kKind = Kind::srq;
    Srq(Context& context, const abi::CreateSrq& request);

    abi::CreateSrq::Reply modify(abi::Handle handle, uint32_t mask, const ibv_srq_attr& wanted);
    transport::ReceiveQueue& queue() { return queue_; }
    void retire(abi::Destroy::Reply& reply) override;
    void abandon(EndingQps& qps) override;

    const std::shared_ptr<Xrcd> xrcd;
    // Its QPs are all there.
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

// Throws EINVAL if a program's number is too large.
void check_at_most(std::string_view name, uint64_t value, std::string_view limit_name,
                   uint64_t limit);

}  // namespace uroce::control
