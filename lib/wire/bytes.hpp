// Big-endian fields at any alignment.
#pragma once

#include <endian.h>

#include <cstdint>
#include <cstring>
#include <span>

namespace uroce::wire {

using Bytes = std::span<const uint8_t>;
using MutableBytes = std::span<uint8_t>;

template <class T>
T load_raw(const uint8_t* at) {
    T value;
    std::memcpy(&value, at, sizeof value);
    return value;
}

template <class T>
void store_raw(uint8_t* at, const T& value) {
    std::memcpy(at, &value, sizeof value);
}

inline uint16_t load16(const uint8_t* at) { return be16toh(load_raw<uint16_t>(at)); }
inline uint32_t load32(const uint8_t* at) { return be32toh(load_raw<uint32_t>(at)); }
inline uint64_t load64(const uint8_t* at) { return be64toh(load_raw<uint64_t>(at)); }
inline void store16(uint8_t* at, uint16_t value) { store_raw<uint16_t>(at, htobe16(value)); }
inline void store32(uint8_t* at, uint32_t value) { store_raw<uint32_t>(at, htobe32(value)); }
inline void store64(uint8_t* at, uint64_t value) { store_raw<uint64_t>(at, htobe64(value)); }

// The Internet checksum: add up any number of pieces, all but the last even in size, then fold.
inline uint32_t checksum_add(Bytes bytes, uint32_t sum = 0) {
    size_t at = 0;
    for (; at + 1 < bytes.size(); at += 2) sum += load16(&bytes[at]);
    return at < bytes.size() ? sum + (bytes[at] << 8) : sum;
}

inline uint16_t checksum_fold(uint32_t sum) {
    sum = (sum & 0xffff) + (sum >> 16);
    return ~(sum + (sum >> 16));
}

}  // namespace uroce::wire
