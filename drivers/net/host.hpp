#pragma once

#include <cstddef>
#include <vector>

#include "abi/limits.hpp"
#include "addressing/settings.hpp"

namespace uroce::net {

// The host's addresses, for the default device to mirror: IPv4 (127.0.0.1 if there is no other),
// then IPv6, link-local ones last. The default limit leaves room for the device's link-local GID.
std::vector<addressing::Address> host_addresses(size_t limit = abi::kMaxGids - 1);

}  // namespace uroce::net
