#include "environment.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "base/error.hpp"
#include "base/text.hpp"
#include "installation.hpp"

namespace uroce::cli {
namespace {

namespace fs = std::filesystem;

// A second name for the verbs library, which no program's own search path has.
constexpr const char* kVerbsAlias = "liburoce-verbs.so";

std::string joined(const std::string& first, const std::string& second) {
    return first.empty() || second.empty() ? first + second : first + ':' + second;
}

void remove_entries(const char* name, const char* separators, bool (*unwanted)(const fs::path&)) {
    std::string list = variable(name);
    for (size_t start = 0; start < list.size();) {
        const size_t end = std::min(list.find_first_of(separators, start), list.size());
        if (!unwanted(list.substr(start, end - start)))
            start = end + 1;
        else
            list.erase(start == 0 ? 0 : start - 1, end - start + 1);
    }
    set_variable(name, list);
}

bool is_shim_folder(const fs::path& folder) {
    return folder.is_absolute() && ::access((folder / kPreloadLibrary).c_str(), F_OK) == 0;
}

bool is_shim(const fs::path& library) {
    return library.filename().string().starts_with(kVerbsLibrary) || library == kPreloadLibrary ||
           library == kVerbsAlias || is_shim_folder(library.parent_path());
}

// What our library leaves undefined comes from the system's, through kStockAlias. A program's own
// rdma-core has other private symbols, so its library is loaded as well, and comes before that.
std::string behind_shims(const fs::path& folder, const fs::path& stock_library) {
    std::error_code ignored;
    if (fs::equivalent(stock_library, folder / kStockAlias, ignored)) return {};
    if (stock_library.string().find_first_of(" :") == std::string::npos) return stock_library;
    complain("uroce", fmt::format("the system's libibverbs stands in for {}, because LD_PRELOAD "
                                  "cannot hold a path with ' ' or ':'",
                                  quote(stock_library.string())));
    return {};
}

}  // namespace

std::string variable(const char* name) {
    const char* value = std::getenv(name);
    return value ? value : "";
}

void set_variable(const char* name, const std::string& value) {
    check(value.empty() ? ::unsetenv(name) : ::setenv(name, value.c_str(), 1), name);
}

void remove_shims() {
    remove_entries("LD_PRELOAD", ": ", is_shim);
    remove_entries("LD_LIBRARY_PATH", ":;", is_shim_folder);
}

void add_shims(const fs::path& folder, const fs::path& stock_library) {
    if (folder.string().find_first_of(":;") != std::string::npos)
        fail(EINVAL, "the dynamic loader cannot search {}; install in a path without ':' or ';'",
             folder.string());
    // LD_PRELOAD cannot hold a space, but the loader finds bare names on LD_LIBRARY_PATH.
    const std::string shims = !folder.string().contains(' ')
                                  ? joined(folder / kVerbsLibrary, folder / kPreloadLibrary)
                                  : joined(kVerbsAlias, kPreloadLibrary);
    // The user's own preloads come first, so that they can wrap verbs.
    set_variable("LD_PRELOAD", joined(joined(variable("LD_PRELOAD"), shims),
                                      behind_shims(folder, stock_library)));
    set_variable("LD_LIBRARY_PATH", joined(folder, variable("LD_LIBRARY_PATH")));

    const std::string allow_preloads = "verify_asan_link_order=0";
    const std::string asan_options = variable("ASAN_OPTIONS");
    if (!asan_options.starts_with(allow_preloads))
        set_variable("ASAN_OPTIONS", joined(allow_preloads, asan_options));
}

}  // namespace uroce::cli
