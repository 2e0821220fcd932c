// Reads the captures that tests compare with.
#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <vector>

#include "wire/bytes.hpp"

namespace uroce::test {

using Frame = std::vector<uint8_t>;

inline std::filesystem::path data_path(const std::filesystem::path& name) {
    return UROCE_TEST_DATA / name;
}

// Classic little-endian pcap.
inline std::vector<Frame> read_pcap(const std::filesystem::path& path) {
    constexpr size_t kFileHeader = 24;
    constexpr size_t kRecordHeader = 16;
    std::ifstream file(path, std::ios::binary);
    const Frame bytes(std::istreambuf_iterator<char>(file), {});
    std::vector<Frame> frames;
    for (size_t at = kFileHeader; at + kRecordHeader <= bytes.size();) {
        const auto size = wire::load_raw<uint32_t>(&bytes[at + 8]);
        at += kRecordHeader;
        frames.emplace_back(bytes.begin() + at, bytes.begin() + at + size);
        at += size;
    }
    return frames;
}

}  // namespace uroce::test
