// How many mbufs a daemon needs, and how much of EAL's memory holds them.
#pragma once

#include "config/config.hpp"

namespace uroce::config {

// Enough for every queue to be full at once.
unsigned frames_needed(const Config& config, unsigned workers);
// For EAL's -m.
unsigned mebibytes_needed(const Config& config, unsigned workers);

}  // namespace uroce::config
