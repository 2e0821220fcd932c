// The other parts of uroce, found from this executable so that a prefix can be moved.
#pragma once

#include <filesystem>

namespace uroce::cli {

inline constexpr const char* kVerbsLibrary = "libibverbs.so.1";
inline constexpr const char* kStockAlias = "libibverbs-stock.so.1";
inline constexpr const char* kPreloadLibrary = "liburoce-preload.so";

std::filesystem::path daemon_program();
std::filesystem::path peer_program();
std::filesystem::path library_folder();

}  // namespace uroce::cli
