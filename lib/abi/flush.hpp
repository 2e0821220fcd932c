// What verbs.h gained for FLUSH and ATOMIC WRITE after rdma-core 44, under names that suit either
// version of it.
#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>

namespace uroce::abi {

inline constexpr auto kWrFlush = static_cast<ibv_wr_opcode>(14);
inline constexpr auto kWcFlush = static_cast<ibv_wc_opcode>(8);
inline constexpr uint64_t kQpExWithFlush = 1 << 11;

inline constexpr uint32_t kAccessFlushGlobal = 1 << 8;
inline constexpr uint32_t kAccessFlushPersistent = 1 << 9;

// Bits of device_cap_flags_ex, which only the kernel's header names, and of the ODP capabilities.
inline constexpr uint64_t kDeviceFlushGlobal = 1ULL << 38;
inline constexpr uint64_t kDeviceAtomicWrite = 1ULL << 40;
inline constexpr uint32_t kOdpSupportFlush = 1 << 6;
inline constexpr uint32_t kOdpSupportAtomicWrite = 1 << 7;

// ibv_placement_type and ibv_selectivity_level. The FETH has the same values.
inline constexpr uint8_t kFlushGlobal = 1 << 0;
inline constexpr uint8_t kFlushPersistent = 1 << 1;
inline constexpr uint8_t kFlushRange = 0;
inline constexpr uint8_t kFlushRegion = 1;

struct Feth {
    uint8_t type;
    uint8_t level;

    static constexpr Feth decode(uint32_t bits) {
        return {static_cast<uint8_t>(bits & 0xf), static_cast<uint8_t>(bits >> 4 & 3)};
    }
    constexpr uint32_t encode() const { return level << 4 | type; }
    constexpr bool is_valid() const {
        return type != 0 && type <= (kFlushGlobal | kFlushPersistent) && level <= kFlushRegion;
    }
    constexpr uint32_t access() const {
        return (type & kFlushGlobal ? kAccessFlushGlobal : 0) |
               (type & kFlushPersistent ? kAccessFlushPersistent : 0);
    }
};

namespace detail {

template <class Base>
struct WithFlush : Base {
    void (*wr_flush)(ibv_qp_ex* qp, uint32_t rkey, uint64_t remote_addr, size_t length,
                     uint8_t type, uint8_t level);
};

template <class Base>
    requires requires { &Base::wr_flush; }
struct WithFlush<Base> : Base {};

}  // namespace detail

// ibv_qp_ex, up to the member that ibv_wr_flush calls.
using QpEx = detail::WithFlush<ibv_qp_ex>;

}  // namespace uroce::abi
