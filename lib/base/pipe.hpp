#pragma once

#include <fcntl.h>
#include <sys/socket.h>

#include "base/error.hpp"
#include "base/fd.hpp"

namespace uroce {

// Two connected descriptors, which close on exec.
struct Pipe {
    Fd reader;
    Fd writer;

    static Pipe for_bytes(int flags = 0) {
        int ends[2];
        check(::pipe2(ends, O_CLOEXEC | flags), "make a pipe");
        return {Fd(ends[0]), Fd(ends[1])};
    }
    static Pipe for_messages() {
        int ends[2];
        check(::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends), "make a socket pair");
        return {Fd(ends[0]), Fd(ends[1])};
    }
};

}  // namespace uroce
