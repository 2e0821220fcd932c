// Waiting in rdma_get_cm_event.
#pragma once

#include "abi/cm_commands.hpp"
#include "shim/open_file.hpp"

namespace uroce::preload {

// Waits as the kernel's node does: it obeys O_NONBLOCK, signals and cancellation, and goes on if
// another thread closes the channel. Returns 0, EAGAIN or EINTR, and throws any other Error.
int wait_for_event(const shim::OpenFile& channel, abi::CmResponse& response);

}  // namespace uroce::preload
