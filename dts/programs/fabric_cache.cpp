// fabric-cache free: checks that libfabric's registration cache learns of a free. It is linked so
// that libfabric is loaded after libc, as when an MPI library brings it in.
#include <malloc.h>
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>

#include <cstdlib>
#include <cstring>
#include <vector>

#include "cases.hpp"

namespace {

// Registers a large block twice and frees it, and then registers its successor.
void key_changes_after_free() {
    constexpr size_t kSize = 4 << 20;
    fi_info* hints = fi_allocinfo();
    hints->fabric_attr->prov_name = ::strdup("verbs");
    hints->ep_attr->type = FI_EP_MSG;
    hints->mode = UINT64_MAX;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    fi_info* info = nullptr;
    fid_fabric* fabric = nullptr;
    fid_domain* domain = nullptr;
    REQUIRE(fi_getinfo(fi_version(), nullptr, nullptr, 0, hints, &info) == 0);
    REQUIRE(fi_fabric(info->fabric_attr, &fabric, nullptr) == 0);
    REQUIRE(fi_domain(fabric, info, &domain, nullptr) == 0);

    ::mallopt(M_MMAP_THRESHOLD, kSize / 2);
    std::vector<uint64_t> keys;
    for (const int registrations : {2, 1}) {
        void* block = std::malloc(kSize);
        for (int count = 0; count < registrations; ++count) {
            fid_mr* region = nullptr;
            REQUIRE(fi_mr_reg(domain, block, kSize, FI_SEND, 0, 0, 0, &region, nullptr) == 0);
            keys.push_back(fi_mr_key(region));
            REQUIRE(fi_close(&region->fid) == 0);
        }
        std::free(block);
    }
    REQUIRE(keys[0] == keys[1] && keys[1] != keys[2]);
}

}  // namespace

int main(int argc, char** argv) {
    return cases::run({{"free", key_changes_after_free}}, argc, argv);
}
