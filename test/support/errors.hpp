#pragma once

#include <functional>

#include "base/error.hpp"

namespace uroce {

// The errno value that `action` throws, or 0.
inline int error_of(const std::function<void()>& action) {
    try {
        action();
        return 0;
    } catch (const Error& error) {
        return error.code();
    }
}

}  // namespace uroce
