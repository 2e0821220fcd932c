#include "installation.hpp"

#include "base/error.hpp"

namespace uroce::cli {
namespace {

namespace fs = std::filesystem;

fs::path bin_folder() { return fs::read_symlink("/proc/self/exe").parent_path(); }

fs::path installed(const fs::path& path) {
    if (!fs::exists(path))
        fail(ENOENT, "{} is missing; use the uroce that `meson install` installs", path.string());
    return path;
}

}  // namespace

fs::path daemon_program() { return installed(bin_folder() / "dpdk-uroce"); }

fs::path peer_program() { return installed(library_folder() / "uroce-peer"); }

fs::path library_folder() {
    fs::path folder = bin_folder().parent_path() / "lib/uroce";
    installed(folder / kVerbsLibrary);
    installed(folder / kPreloadLibrary);
    return folder;
}

}  // namespace uroce::cli
