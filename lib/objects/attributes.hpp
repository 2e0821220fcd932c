// A device as verbs describes it.
#pragma once

#include "abi/commands.hpp"

namespace uroce::objects {

class Device;

ibv_device_attr_ex device_attributes(const Device& device);
ibv_port_attr port_attributes(const Device& device);
abi::QueryGids::Reply gid_table(const Device& device);

}  // namespace uroce::objects
