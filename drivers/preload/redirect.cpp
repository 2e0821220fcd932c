#include "preload/redirect.hpp"

#include <cstring>
#include <new>
#include <string_view>

#include "preload/daemon.hpp"

namespace uroce::preload {
namespace {

bool is_within(std::string_view path, std::string_view folder) {
    return path.starts_with(folder) && (path.size() == folder.size() || path[folder.size()] == '/');
}

// Where `path` lies within the daemon's folder, or nothing.
std::string_view relative_place(std::string_view path) {
    // The list in infiniband_verbs stays real: the stock libibverbs would find devices there.
    if (is_within(path, "/sys/class/infiniband") ||
        path.starts_with("/sys/class/infiniband_verbs/uverbs"))
        return path.substr(std::strlen("/sys"));
    return is_within(path, "/dev/infiniband") ? path : "";
}

}  // namespace

Redirected::Redirected(const char* path) : original_(path) {
    const std::string_view place = relative_place(path ? path : "");
    if (place.empty()) return;
    try {
        replacement_ = sysfs_view(place.find("counters") != place.npos);
        if (!replacement_.empty()) replacement_ += place;
    } catch (const std::bad_alloc&) {
        replacement_.clear();
    }
}

}  // namespace uroce::preload
