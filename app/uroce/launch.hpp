// Starts a daemon in the background, as no child of the program and with none of its streams.
#pragma once

#include <string>

#include "commands.hpp"

namespace uroce::cli {

// Returns once the daemon serves, or has found that another has the socket. It exits `linger`
// seconds after its last client. If it fails to start, what it printed is shown.
// `listener` is the socket, if a predecessor has handed that over.
void launch_daemon(const std::string& socket, const DaemonOptions& options, int linger,
                   Fd listener = {});

}  // namespace uroce::cli
