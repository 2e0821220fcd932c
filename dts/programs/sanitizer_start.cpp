// Lets a program run with sanitized shims. A sanitizer calls free and realloc while it starts the
// process or a thread, when no instrumented code can run, so these must not reach the shim's
// wrappers. With an allocator other than glibc's, those only pass the call on anyway.
#include <cstddef>

#define UNSANITIZED extern "C" [[gnu::no_sanitize("address", "thread", "undefined")]]

extern "C" void __interceptor_free(void*);
extern "C" void* __interceptor_realloc(void*, size_t);

UNSANITIZED void free(void* block) { __interceptor_free(block); }

UNSANITIZED void* realloc(void* block, size_t size) { return __interceptor_realloc(block, size); }

// TSan's symbolizer would call mmap and munmap at such moments too. addr2line reads the reports.
UNSANITIZED const char* __tsan_default_options() { return "symbolize=0"; }
