// Preloaded into a daemon. While the file $NO_WORKER_MEMORY exists, every allocation fails on its
// main thread, which is the first worker, and adds a byte to that file.
#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <new>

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

void* operator new(size_t size) {
    void* memory = must_fail() ? nullptr : std::malloc(size);
    if (!memory) throw std::bad_alloc();
    return memory;
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*size*/) noexcept { std::free(memory); }
