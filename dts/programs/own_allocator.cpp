// A program whose allocator is linked in, and unmaps with its lock held. It closes its descriptors
// and then frees registered memory, when the verbs library would like to connect anew.
#include <infiniband/verbs.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <utility>

namespace {

// A real lock would hang.
struct Lock {
    void lock() {
        if (std::exchange(is_held, true)) std::abort();
    }
    void unlock() { is_held = false; }

    bool is_held = false;
};

constinit Lock heap_lock;

struct alignas(64) Header {
    size_t size;
};

Header* header_of(void* block) { return static_cast<Header*>(block) - 1; }

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void* malloc(size_t size) noexcept {
    const std::scoped_lock lock(heap_lock);
    void* pages = ::mmap(nullptr, sizeof(Header) + size, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return pages == MAP_FAILED ? nullptr : new (pages) Header{size} + 1;
}

void free(void* block) noexcept {
    const std::scoped_lock lock(heap_lock);
    if (block) ::munmap(header_of(block), sizeof(Header) + header_of(block)->size);
}

void* calloc(size_t count, size_t size) noexcept { return malloc(count * size); }

void* aligned_alloc(size_t /*alignment*/, size_t size) noexcept { return malloc(size); }

void* realloc(void* block, size_t size) noexcept {
    void* moved = malloc(size);
    if (block && moved) std::memcpy(moved, block, std::min(size, header_of(block)->size));
    if (moved) free(block);
    return moved;
}
}
#pragma GCC visibility pop

int main() {
    constexpr size_t kSize = 1 << 20;
    ibv_pd* pd = ibv_alloc_pd(ibv_open_device(*ibv_get_device_list(nullptr)));
    void* block = malloc(kSize);
    const bool is_registered = ibv_reg_mr(pd, block, kSize, IBV_ACCESS_LOCAL_WRITE) != nullptr;
    ::closefrom(3);
    free(block);
    return is_registered ? EXIT_SUCCESS : EXIT_FAILURE;
}
