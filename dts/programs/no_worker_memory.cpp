// Preloaded into a daemon. While the file $NO_WORKER_MEMORY exists, every allocation fails on its
// main thread, which is the first worker, and adds a byte to that file.
#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>

namespace {

bool must_fail() {
    const char* path = std::getenv("NO_WORKER_MEMORY");
    const int file = path && ::gettid() == ::getpid() ? ::open(path, O_WRONLY | O_APPEND) : -1;
    if (file < 0) return false;
    const bool counted = ::write(file, "x", 1) == 1;
    ::close(file);
    return counted;
}

}  // namespace

extern "C" void* __libc_malloc(size_t size);

extern "C" void* malloc(size_t size) { return must_fail() ? nullptr : __libc_malloc(size); }
