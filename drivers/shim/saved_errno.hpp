#pragma once

#include <cerrno>

namespace uroce::shim {

// Leaves errno as it found it.
class SavedErrno {
public:
    SavedErrno() = default;
    SavedErrno(const SavedErrno&) = delete;
    ~SavedErrno() { errno = value_; }

private:
    int value_ = errno;
};

}  // namespace uroce::shim
