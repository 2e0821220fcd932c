// What memory regions and windows have in common: an entry in the device's key table.
#pragma once

#include "objects/pd.hpp"
#include "transport/keys.hpp"

namespace uroce::objects {

class KeyOwner : public Object {
public:
    void retire(abi::Destroy::Reply& /*reply*/) override {
        keys().erase(entry_->number);
        context_.device.services.await_workers();
    }
    void abandon(EndingQps& /*qps*/) override { keys().erase(entry_->number); }

protected:
    KeyOwner(Kind kind, Context& context)
        : Object(kind), context_(context), key(key_for(keys().next_number())) {}
    transport::KeyTable& keys() const { return context_.device.tables().keys; }

    Context& context_;
    std::shared_ptr<Pd> pd_;
    std::unique_ptr<transport::Key> entry_;

public:
    // Both the lkey and the rkey. A window's changes when it is bound; this is its first.
    const uint32_t key;

private:
    // The low byte varies too, so that a key that is off by one finds nothing.
    static uint32_t key_for(uint32_t number) { return number << 8 | (number * 0x9e3779b1) >> 24; }
};

}  // namespace uroce::objects
