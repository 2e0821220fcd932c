#pragma once

#include <string>

#include "control/explanations.hpp"

namespace uroce::control {

class Server;

// What `uroce status --json` prints.
std::string status_json(Server& server, const Viewer& viewer);

}  // namespace uroce::control
