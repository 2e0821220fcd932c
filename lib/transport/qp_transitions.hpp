// Which ibv_modify_qp calls are valid.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "wire/numbers.hpp"

namespace uroce::transport {

std::string_view name_of(ibv_qp_state state);

// Returns the state that the call leads to, or throws EINVAL with what is wrong. Address vectors
// are checked where they are resolved.
ibv_qp_state check_modify(uint32_t qpn, ibv_qp_type type, ibv_qp_state current,
                          const ibv_qp_attr& attributes, uint32_t mask, wire::Mtu active_mtu);

// Copies the attributes that `mask` names, apart from the state.
void copy_attributes(ibv_qp_attr& to, const ibv_qp_attr& from, uint32_t mask);

// Linux passes some values to a ConnectX unchecked. Brings those into range, and says what changed.
std::vector<std::string> fit_attributes(ibv_qp_attr& attributes, uint32_t mask,
                                        wire::Mtu active_mtu);

}  // namespace uroce::transport
