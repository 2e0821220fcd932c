#include "abi/environment.hpp"

#include <charconv>
#include <cstdlib>

namespace uroce::abi {
namespace {

struct Remembered {
    const char* name;
    char value[256];  // room for two socket paths
};

constinit Remembered remembered[] = {
    {kSocketVariable}, {kDeviceVariable}, {kRunVariable}, {kStrictVariable}, {kGuestVariable}};

}  // namespace

[[gnu::no_sanitize("address", "thread")]] void remember_environment(
    const char* const* environment) {
    for (; environment && *environment; ++environment) {
        for (auto& [name, value] : remembered) {
            const char* text = *environment;
            const char* wanted = name;
            while (*wanted && *wanted == *text) ++wanted, ++text;
            if (*wanted || *text++ != '=') continue;
            for (size_t at = 0; at + 1 < sizeof value && text[at]; ++at) value[at] = text[at];
        }
    }
}

std::string_view setting(const char* variable) {
    if (const char* value = std::getenv(variable)) return value;
    if (std::getenv(kSocketVariable)) return {};
    for (const auto& [name, value] : remembered)
        if (std::string_view(name) == variable) return value;
    return {};
}

uint64_t run_from_environment() {
    const std::string_view text = setting(kRunVariable);
    uint64_t run = 0;
    std::from_chars(text.begin(), text.end(), run);
    return run;
}

}  // namespace uroce::abi
