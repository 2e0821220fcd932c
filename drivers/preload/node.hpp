// The emulated /dev/infiniband/rdma_cm. See abi/cm_commands.hpp.
#pragma once

#include <sys/stat.h>

namespace uroce::preload {

bool is_cm_node(const char* path);
// Returns a new event channel, or -1 with errno set.
int open_cm_node(int flags);
// Makes a channel look like the kernel's character device. Leaves any other file as it is.
void disguise_cm_channel(struct stat& status);

}  // namespace uroce::preload
