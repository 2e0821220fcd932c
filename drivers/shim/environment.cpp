#include "abi/environment.hpp"

// The loader gives a constructor the arguments of main. With -z initfirst, getenv doesn't work yet.
[[gnu::constructor, gnu::no_sanitize("address", "thread")]] static void remember(
    int /*argc*/, char** /*argv*/, char** environment) {
    uroce::abi::remember_environment(environment);
}
