#include "objects/reserve.hpp"

#include <sys/mman.h>

#include <atomic>
#include <new>

#include "base/error.hpp"

namespace uroce::objects {
namespace {

// Never touched, so it costs only address space.
constexpr size_t kReserveSize = 16 << 20;
std::atomic<void*> reserve = nullptr;

void spend_reserve() {
    void* memory = reserve.exchange(nullptr);
    if (!memory) throw std::bad_alloc();
    ::munmap(memory, kReserveSize);
}

}  // namespace

void require_spare_memory() {
    if (reserve.load()) return;
    void* memory =
        ::mmap(nullptr, kReserveSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) fail(ENOMEM, "the daemon is out of memory");
    reserve = memory;
    std::set_new_handler(spend_reserve);
}

}  // namespace uroce::objects
