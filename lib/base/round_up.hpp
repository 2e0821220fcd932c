#pragma once

#include <cstdint>

namespace uroce {

// To a multiple of `step`.
constexpr uint64_t round_up(uint64_t size, uint64_t step) {
    return (size + step - 1) / step * step;
}

}  // namespace uroce
