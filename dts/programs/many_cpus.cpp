// Preloaded into `uroce`, this makes CPU_COUNT find 64 CPUs in any affinity.
#include <sched.h>

// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" int __sched_cpucount(size_t /*size*/, const cpu_set_t* /*cpus*/) noexcept { return 64; }
