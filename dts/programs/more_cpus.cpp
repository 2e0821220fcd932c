// Preloaded into a daemon, this adds $MORE_CPUS imaginary CPUs to those that a thread may use, so
// that a small machine can run the threads of a larger one.
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

namespace {

int add_cpus(int status, size_t size, cpu_set_t* cpus) {
    const char* more = std::getenv("MORE_CPUS");
    if (status != 0 || !more) return status;
    const long first = ::sysconf(_SC_NPROCESSORS_CONF);
    const long end = first + std::strtol(more, nullptr, 10);
    for (long cpu = first; cpu < end; ++cpu) CPU_SET_S(cpu, size, cpus);
    return 0;
}

template <class Function>
Function* next(const char* name) {
    return reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, name));
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's names are reserved.
extern "C" int sched_getaffinity(pid_t pid, size_t size, cpu_set_t* cpus) noexcept {
    const auto real = next<int(pid_t, size_t, cpu_set_t*)>("sched_getaffinity");
    return add_cpus(real(pid, size, cpus), size, cpus);
}

extern "C" int pthread_getaffinity_np(pthread_t thread, size_t size, cpu_set_t* cpus) noexcept {
    const auto real = next<int(pthread_t, size_t, cpu_set_t*)>("pthread_getaffinity_np");
    return add_cpus(real(thread, size, cpus), size, cpus);
}

// EAL gives its own threads the CPUs that no lcore has. If all are imaginary, they stay put.
extern "C" int pthread_setaffinity_np(pthread_t thread, size_t size,
                                      const cpu_set_t* cpus) noexcept {
    const auto real = next<int(pthread_t, size_t, const cpu_set_t*)>("pthread_setaffinity_np");
    const int error = real(thread, size, cpus);
    return error == EINVAL ? 0 : error;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
