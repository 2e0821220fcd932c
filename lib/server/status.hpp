#pragma once

#include <string>

#include "objects/explanations.hpp"

namespace uroce::server {

class Server;

// What `uroce status --json` prints.
std::string status_json(Server& server, const objects::Viewer& viewer);

}  // namespace uroce::server
