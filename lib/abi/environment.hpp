// The variables through which `uroce run` speaks to the shims.
#pragma once

#include <cstdint>
#include <string_view>

namespace uroce::abi {

inline constexpr const char* kSocketVariable = "UROCE_SOCKET";
inline constexpr const char* kDeviceVariable = "UROCE_DEVICE";
inline constexpr const char* kRunVariable = "UROCE_RUN";        // in decimal; see Follow
inline constexpr const char* kStrictVariable = "UROCE_STRICT";  // 1 under --strict
// "SOCKET=OTHER": a process that is no longer root reaches the daemon of SOCKET at OTHER.
inline constexpr const char* kGuestVariable = "UROCE_GUEST_SOCKET";

// Keeps a copy of them, since a program may clear or overwrite its environment. It calls no
// function, and so works before the C library or a sanitizer has started.
void remember_environment(const char* const* environment);

// Empty if it is unset. Once kSocketVariable has gone, the values are those that were remembered.
std::string_view setting(const char* variable);

// 0 if kRunVariable is unset.
uint64_t run_from_environment();

}  // namespace uroce::abi
