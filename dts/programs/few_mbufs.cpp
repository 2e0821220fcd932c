// Preloaded into a daemon, this gives it a pool too small for even one QP's window.
#include <dlfcn.h>

#include <cstdint>

extern "C" void* rte_pktmbuf_pool_create(const char* name, unsigned /*count*/, unsigned /*cache*/,
                                         uint16_t private_size, uint16_t data_room, int socket) {
    const auto next = reinterpret_cast<decltype(&rte_pktmbuf_pool_create)>(
        ::dlsym(RTLD_NEXT, "rte_pktmbuf_pool_create"));
    return next(name, 48, 0, private_size, data_room, socket);
}
