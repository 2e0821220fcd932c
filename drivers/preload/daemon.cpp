#include "preload/daemon.hpp"

#include "abi/commands.hpp"
#include "abi/socket.hpp"
#include "base/error.hpp"
#include "shim/saved_errno.hpp"
#include "shim/uncancellable.hpp"

namespace uroce::preload {

std::string sysfs_view(bool with_fresh_counters) {
    // Most callers, such as stat and opendir, are not cancellation points.
    const shim::Uncancellable uncancellable;
    const shim::SavedErrno saved_errno;
    std::string view;
    try {
        const Fd daemon = abi::connect_to(abi::socket_path_from_environment());
        const auto reply = abi::call(daemon.get(), abi::ListDevices{with_fresh_counters});
        view.assign(reply.sysfs_root, ::strnlen(reply.sysfs_root, sizeof reply.sysfs_root));
        const std::string_view device = abi::setting(abi::kDeviceVariable);
        if (!view.empty() && !device.empty()) view.append("/only/").append(device);
    } catch (const std::exception&) {
        view.clear();
    }
    return view;
}

}  // namespace uroce::preload
