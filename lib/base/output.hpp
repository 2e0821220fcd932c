// Output that cannot be written fails the command.
#pragma once

#include <cstdio>

#include "base/error.hpp"
#include "base/fd.hpp"

namespace uroce {

// Also fails for what an earlier write has lost.
inline void flush_output() {
    check(std::fflush(stdout) != 0 || std::ferror(stdout) ? -1 : 0, "write the output");
}

// Some file systems report a failed write only now.
inline void close_output(Fd file, std::string_view action) {
    check(::close(file.release()), action);
}

}  // namespace uroce
