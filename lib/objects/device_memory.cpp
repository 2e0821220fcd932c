#include "objects/device_memory.hpp"

namespace uroce::objects {
namespace {

Arena::Block allocate_device_memory(Context& context, uint64_t length) {
    if (length == 0) fail(EINVAL, "the length is 0");
    check_at_most("the length", length, "max_dm_size", abi::kMaxDeviceMemory);
    const uint64_t left = abi::kMaxDeviceMemory - context.device_memory_used;
    if (length > left) fail(ENOMEM, "only {} bytes of device memory are left", left);
    return {context.arena, length};
}

}  // namespace

DeviceMemory::DeviceMemory(Context& context, uint64_t length)
    : Object(kKind),
      length(length),
      block(allocate_device_memory(context, length)),
      context_(context) {
    context.device_memory_used += length;
}

}  // namespace uroce::objects
