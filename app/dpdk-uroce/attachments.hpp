// Opens the port that the configuration gives each device.
#pragma once

#include <vector>

#include "config/config.hpp"
#include "objects/device.hpp"

namespace uroce::app {

std::vector<objects::Attachment> attach_all(const config::Config& config, rte_mempool* pool,
                                            unsigned workers);

}  // namespace uroce::app
