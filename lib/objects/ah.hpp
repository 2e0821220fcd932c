// An address handle.
#pragma once

#include "objects/pd.hpp"
#include "transport/environment.hpp"

namespace uroce::objects {

class Ah : public Object {
public:
    static constexpr Kind kKind = Kind::ah;
    // May throw Unresolved.
    Ah(Context& context, const abi::CreateAh& request);

    // What a work request names it by.
    uint32_t number() const { return entry_->number; }
    void retire(abi::Destroy::Reply& reply) override;
    void abandon(EndingQps& qps) override;

private:
    Device& device_;
    const std::shared_ptr<Pd> pd_;
    std::shared_ptr<transport::AddressHandle> entry_;
};

}  // namespace uroce::objects
