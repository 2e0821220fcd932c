#pragma once

#include <string>

namespace uroce::preload {

// A path as the kernel should see it: those of RDMA devices lead into the daemon's folder.
// Any other costs a few comparisons, and is safe in a signal handler.
class Redirected {
public:
    explicit Redirected(const char* path);
    const char* get() const { return replacement_.empty() ? original_ : replacement_.c_str(); }

private:
    const char* original_;
    std::string replacement_;
};

}  // namespace uroce::preload
