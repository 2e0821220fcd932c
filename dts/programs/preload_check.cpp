// preload-check CASE: checks that the C library's calls behave as they do without the preload.
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>

#include "cases.hpp"

namespace {

constexpr const char* kDevice = "/sys/class/infiniband/uroce0";

void dlerror_survives_first_calls() {
    REQUIRE(::dlopen("/no/such/library", RTLD_NOW) == nullptr);
    struct stat status{};
    REQUIRE(::access("/", F_OK) == 0 && ::stat("/", &status) == 0 && ::chdir("/") == 0);
    REQUIRE(::dlerror() != nullptr);
}

void stat_is_no_cancellation_point() {
    const auto look = [](void*) -> void* {
        ::pthread_cancel(::pthread_self());
        struct stat status{};
        REQUIRE(::stat(kDevice, &status) == 0);
        return nullptr;
    };
    pthread_t thread{};
    void* result = &thread;
    REQUIRE(::pthread_create(&thread, nullptr, look, nullptr) == 0);
    ::pthread_join(thread, &result);
    REQUIRE(result == nullptr);
}

void errno_is_left_alone() {
    errno = EDOM;
    REQUIRE(::access(kDevice, F_OK) == 0 && errno == EDOM);
    REQUIRE(::open("/dev/infiniband/rdma_cm", O_RDWR) >= 0 && errno == EDOM);
    REQUIRE(::write(-1, "", 1) == -1 && errno == EBADF);
}

const cases::Table kCases{
    {"dlerror", dlerror_survives_first_calls},
    {"cancel", stat_is_no_cancellation_point},
    {"errno", errno_is_left_alone},
};

}  // namespace

int main(int argc, char** argv) { return cases::run(kCases, argc, argv); }
