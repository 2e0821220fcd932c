// A memory window. Work requests bind and invalidate it, on the workers.
#pragma once

#include "objects/key_owner.hpp"

namespace uroce::objects {

class Mw : public KeyOwner {
public:
    static constexpr Kind kKind = Kind::mw;
    Mw(Context& context, const abi::AllocWindow& request) : KeyOwner(kKind, context) {
        if (request.type != IBV_MW_TYPE_1 && request.type != IBV_MW_TYPE_2)
            fail(EINVAL, "{} is not a type of memory window", request.type);
        pd_ = context.get<Pd>(request.pd);
        entry_ = std::make_unique<transport::Key>(transport::KeyKind(request.type), pd_->id,
                                                  transport::Grant{.key = key});
        keys().insert(*entry_);
    }
};

}  // namespace uroce::objects
