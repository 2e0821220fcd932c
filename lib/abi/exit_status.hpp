#pragma once

namespace uroce::abi {

// Of both programs.
inline constexpr int kUsageError = 2;
// Of the daemon. By this `uroce run` knows that it lost a race to start one.
inline constexpr int kSocketTaken = 3;

}  // namespace uroce::abi
