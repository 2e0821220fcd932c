// What ibv_alloc_dm gives. It lies in the context's arena, which both sides map.
#pragma once

#include "objects/context.hpp"

namespace uroce::objects {

class DeviceMemory : public Object {
public:
    static constexpr Kind kKind = Kind::dm;
    DeviceMemory(Context& context, uint64_t length);
    ~DeviceMemory() override { context_.device_memory_used -= length; }

    const uint64_t length;
    const Arena::Block block;

private:
    Context& context_;
};

}  // namespace uroce::objects
