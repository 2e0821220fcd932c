// The default daemon serves every command of its user, so the CPUs, priority and limits of the
// command that happens to start it must not bind it.
#pragma once

#include <sys/types.h>

namespace uroce::cli {

// Gives this process the settings of an ordinary one, as far as it is allowed to.
void shed_inheritance();

// Whether a daemon started from here would have a higher priority or limit than this one, and no
// lower one.
bool could_start_freer_daemon(pid_t daemon);

}  // namespace uroce::cli
