// This process's connection to the connection manager. Any thread or signal handler may use it,
// and a forked child gets its own. Calls throw Error, and are not cancellation points.
#pragma once

#include <optional>

#include "abi/cm_commands.hpp"
#include "base/fd.hpp"
#include "shim/open_file.hpp"

namespace uroce::preload {

using shim::OpenFile;

Fd open_cm_channel();
// `id` is the one that the command names, or 0.
abi::CmResponse call_cm(uint32_t code, const abi::CmArguments& arguments, uint32_t id,
                        const OpenFile& channel, std::optional<OpenFile> old_channel = {});

}  // namespace uroce::preload
