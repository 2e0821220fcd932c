#pragma once

#include <sys/random.h>

#include <cstdint>

#include "base/error.hpp"

namespace uroce {

// One that nobody can guess.
inline uint64_t random_number() {
    uint64_t number = 0;
    check(::getrandom(&number, sizeof number, 0), "choose a random number");
    return number;
}

}  // namespace uroce
