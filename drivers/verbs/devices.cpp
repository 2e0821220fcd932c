// Finding and opening devices.
#include <algorithm>

#include "base/text.hpp"
#include "verbs/context.hpp"

namespace uroce::verbs {
namespace {

Device& remembered(const std::string& socket, const abi::ListDevices::Device& listed,
                   unsigned index) {
    // Without a lock, which a fork could leave held.
    static std::atomic<Device*> first_known = nullptr;
    Device* first = first_known;
    for (Device* known = first; known; known = known->next_known)
        if (known->socket == socket && known->guid == listed.guid &&
            std::strcmp(known->name, listed.name) == 0)
            return *known;
    auto fresh = std::make_unique<Device>();
    Device& device = *fresh;
    device.next_known = first;
    device.socket = socket;
    device.guid = listed.guid;
    device.node_type = IBV_NODE_CA;
    device.transport_type = IBV_TRANSPORT_IB;
    std::memcpy(device.name, listed.name, sizeof device.name);
    set_text(device.dev_name, fmt::format("uverbs{}", index));
    set_text(device.dev_path, fmt::format("/sys/class/infiniband_verbs/{}", device.dev_name));
    set_text(device.ibdev_path, fmt::format("/sys/class/infiniband/{}", device.name));
    return first_known.compare_exchange_strong(first, &device) ? *fresh.release()
                                                               : remembered(socket, listed, index);
}

abi::ListDevices::Reply list_devices(const std::string& socket) {
    try {
        return abi::call(abi::connect_to(socket).get(), abi::ListDevices{});
    } catch (const Error& error) {
        // Programs would say only that there is no device.
        std::fprintf(stderr, "uroce: %s\n", error.what());
        throw;
    }
}

}  // namespace

UROCE_VERB ibv_device** ibv_get_device_list(int* count) {
    if (count) *count = 0;
    return pointer_from([&] {
        const std::string socket = abi::socket_path_from_environment();
        const abi::ListDevices::Reply listed = list_devices(socket);
        const std::string_view only = abi::setting(abi::kDeviceVariable);
        auto list = std::make_unique<ibv_device*[]>(listed.count + 1);
        int size = 0;
        for (unsigned index = 0; index < listed.count; ++index)
            if (only.empty() || only == listed.devices[index].name)
                list[size++] = &remembered(socket, listed.devices[index], index);
        if (count) *count = size;
        return list.release();
    });
}

UROCE_VERB void ibv_free_device_list(ibv_device** list) { delete[] list; }
UROCE_VERB const char* ibv_get_device_name(ibv_device* device) { return device->name; }
UROCE_VERB __be64 ibv_get_device_guid(ibv_device* device) { return ours<Device>(device).guid; }
// The kernel has no index for it, so librdmacm goes by the GUID.
UROCE_VERB int ibv_get_device_index(ibv_device* /*device*/) { return -1; }

UROCE_VERB ibv_context* ibv_open_device(ibv_device* device) {
    return pointer_from([&] { return &(new Context(ours<Device>(device)))->context; });
}

UROCE_VERB int ibv_close_device(ibv_context* context) {
    return status_of([&] { Context::of(context).close(); });
}

// The daemon reaches the parent's own pages, so a fork changes nothing for the parent's regions.
UROCE_VERB int ibv_fork_init() { return 0; }
UROCE_VERB ibv_fork_status ibv_is_fork_initialized() { return IBV_FORK_UNNEEDED; }

}  // namespace uroce::verbs
