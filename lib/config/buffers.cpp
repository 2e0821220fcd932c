#include "config/buffers.hpp"

#include <algorithm>

#include "base/round_up.hpp"

namespace uroce::config {

unsigned frames_needed(const Config& config, unsigned workers) {
    constexpr unsigned kShared = 2048;  // held by fault rules, or waiting for the control plane
    constexpr unsigned kPerWorker = 1024;
    constexpr unsigned kPerDeviceQueue = 768;
    constexpr unsigned kPerDpdkPort = 4096;
    unsigned frames = kShared + kPerWorker * workers;
    for (const Device& device : config.devices)
        frames += kPerDeviceQueue * workers + (device.port.empty() ? 0 : kPerDpdkPort);
    return frames;
}

unsigned mebibytes_needed(const Config& config, unsigned workers) {
    constexpr unsigned kKibibytesPerFrame = 5;  // the largest frame, and its mbuf's headers
    constexpr unsigned kForRingsAndDrivers = 128;
    constexpr unsigned kLeast = 256;
    const unsigned pool = frames_needed(config, workers) * kKibibytesPerFrame / 1024;
    return std::max<unsigned>(kLeast, round_up(pool + kForRingsAndDrivers, 64));
}

}  // namespace uroce::config
