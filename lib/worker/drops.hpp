// Words for the frames that a device drops before any QP sees them.
#pragma once

#include <string>

#include "transport/counters.hpp"
#include "wire/packet.hpp"

namespace uroce::worker {

std::string describe_drop(transport::Counter reason, wire::Bytes frame);

}  // namespace uroce::worker
