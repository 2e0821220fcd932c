#pragma once

#include <string>

namespace uroce::preload {

// The folder that stands in for /sys, showing the devices that this program may see. It is empty
// if no daemon answers. Each call makes a brief connection, so nothing goes stale or crosses a
// fork.
std::string sysfs_view(bool with_fresh_counters = false);

}  // namespace uroce::preload
