// What a device offers. ibv_query_device reports these, and the daemon enforces them.
#pragma once

#include <cstdint>

namespace uroce::abi {

inline constexpr uint32_t kMaxDevices = 16;
inline constexpr uint32_t kMaxWorkers = 16;
inline constexpr uint32_t kMaxGids = 256;
inline constexpr uint32_t kMaxChunks = 16;  // of an arena, each as large as all before it

inline constexpr uint32_t kMaxQps = 1U << 18;
inline constexpr uint32_t kMaxSrqs = 1U << 18;
inline constexpr uint32_t kMaxCqs = 1U << 20;
inline constexpr uint32_t kMaxPds = 1U << 20;
inline constexpr uint32_t kMaxAhs = 1U << 20;
inline constexpr uint32_t kMaxKeys = 1U << 20;  // regions and windows together

inline constexpr uint32_t kMaxWorkRequests = 1U << 15;
inline constexpr uint32_t kMaxSrqWorkRequests = 1U << 20;
inline constexpr uint32_t kMaxCqEntries = (1U << 22) - 1;
inline constexpr uint32_t kMaxSges = 32;
inline constexpr uint32_t kMaxInlineData = 976;
inline constexpr uint32_t kMaxReadsAndAtomics = 128;
inline constexpr uint32_t kMaxMulticastGroups = 8192;
inline constexpr uint32_t kMaxQpsPerGroup = 256;
inline constexpr uint64_t kMaxDeviceMemory = 1U << 24;  // per context

}  // namespace uroce::abi
