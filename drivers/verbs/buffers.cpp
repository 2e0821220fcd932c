// The ways to allocate and register memory that came after rdma-core 58. They are built with an
// older verbs.h too, so their types are spelled out here.
#include <sys/mman.h>

#include "verbs/context.hpp"

struct ibv_buf;
struct ibv_mr_init_attr;

namespace uroce::verbs {
namespace {

struct Buffer {
    uint8_t* start;
    size_t size;
    const ibv_pd* pd;

    bool holds(const void* address, size_t length) const {
        const size_t offset =
            reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(start);
        return offset <= size && length <= size - offset;
    }
};

// struct ibv_mr_init_attr. A program's copy may end before the fields that its mask leaves out.
struct RegionRequest {
    static constexpr uint64_t kIova = 1 << 0, kAddress = 1 << 1, kBuffer = 1 << 5;

    size_t length;
    int access;
    uint64_t mask;
    uint64_t iova;
    void* address;
    int dmabuf;
    uint64_t dmabuf_offset;
    void* dma_handle;
    const Buffer* buffer;
};

ibv_mr* register_request(ibv_pd* pd, const RegionRequest& request) {
    return pointer_from([&] {
        Context& context = Context::of(pd->context);
        const uint64_t mask = request.mask;
        if (mask & ~(RegionRequest::kIova | RegionRequest::kAddress | RegionRequest::kBuffer))
            context.reject(EOPNOTSUPP, "ibv_reg_mr_ex: dma-bufs and DMA handles are unsupported");
        if (!(mask & RegionRequest::kAddress))
            context.reject(EINVAL, "ibv_reg_mr_ex: comp_mask lacks IBV_REG_MR_MASK_ADDR");
        if ((mask & RegionRequest::kBuffer) &&
            !(request.buffer && request.buffer->holds(request.address, request.length)))
            context.reject(EINVAL, "ibv_reg_buf_mr: the {} bytes at {} lie outside the buffer",
                           request.length, request.address);
        if ((mask & RegionRequest::kBuffer) && request.buffer->pd != pd)
            context.reject(EINVAL, "ibv_reg_buf_mr: the buffer was allocated for another PD");
        const uint64_t iova = mask & RegionRequest::kIova
                                  ? request.iova
                                  : reinterpret_cast<uint64_t>(request.address);
        return ibv_reg_mr_iova2(pd, request.address, request.length, iova, request.access);
    });
}

}  // namespace

UROCE_VERB void* ibv_alloc_buf(ibv_pd* pd, size_t size, ibv_buf** handle) {
    return pointer_from([&] {
        auto buffer = std::make_unique<Buffer>();
        void* start =
            ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (start == MAP_FAILED) check(-1, "allocate a buffer");
        *buffer = {static_cast<uint8_t*>(start), size, pd};
        *handle = reinterpret_cast<ibv_buf*>(buffer.release());
        return start;
    });
}

UROCE_VERB void ibv_free_buf(ibv_buf* handle) {
    const std::unique_ptr<Buffer> buffer(reinterpret_cast<Buffer*>(handle));
    if (buffer) ::munmap(buffer->start, buffer->size);
}

UROCE_VERB int ibv_export_buf_dmabuf_fd(ibv_buf* /*handle*/) {
    errno = ENODATA;  // no dma-buf is behind it
    return -1;
}

UROCE_VERB ibv_mr* ibv_reg_buf_mr(ibv_pd* pd, ibv_buf* handle, void* address, size_t length,
                                  int access) {
    return register_request(pd, {.length = length,
                                 .access = access,
                                 .mask = RegionRequest::kAddress | RegionRequest::kBuffer,
                                 .address = address,
                                 .buffer = reinterpret_cast<Buffer*>(handle)});
}

UROCE_VERB ibv_mr* ibv_reg_mr_ex(ibv_pd* pd, ibv_mr_init_attr* request) {
    return register_request(pd, *reinterpret_cast<RegionRequest*>(request));
}

}  // namespace uroce::verbs
