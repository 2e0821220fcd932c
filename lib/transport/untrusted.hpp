// Reading what a program wrote to shared memory, and may be changing still.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstring>

namespace uroce::transport {

template <class T>
void copy_out(T& copy, const uint8_t* shared) {
    std::memcpy(&copy, shared, sizeof copy);
    // Keeps the compiler from going back to the original after the copy has been checked.
    std::atomic_signal_fence(std::memory_order_seq_cst);
}

}  // namespace uroce::transport
