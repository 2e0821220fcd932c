#pragma once

#include "objects/context.hpp"

namespace uroce::objects {

class CompletionChannel : public Object {
public:
    static constexpr Kind kKind = Kind::channel;
    explicit CompletionChannel(Context& context)
        : Object(kKind),
          descriptors(context.account->claim_descriptors(EventChannel::kDescriptors)),
          events(context.device.services.loop) {}

    const Account::Claim descriptors;
    EventChannel events;
};

}  // namespace uroce::objects
