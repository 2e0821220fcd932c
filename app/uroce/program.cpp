#include "program.hpp"

#include <dlfcn.h>
#include <link.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <sstream>

#include "base/text.hpp"
#include "environment.hpp"
#include "exec.hpp"
#include "installation.hpp"

namespace uroce::cli {
namespace {

namespace fs = std::filesystem;

bool is_executable(const fs::path& file) {
    std::error_code ignored;
    return fs::is_regular_file(file, ignored) && ::access(file.c_str(), X_OK) == 0;
}

// The kernel takes privileges from a script's interpreter, and ignores the script's own.
fs::path interpreter_or_self(const fs::path& program) {
    char start[256] = "";
    std::ifstream(program).get(start, sizeof start);
    std::string interpreter;
    if (std::string_view(start).starts_with("#!")) std::istringstream(start + 2) >> interpreter;
    return is_executable(interpreter) ? fs::path(interpreter) : program;
}

template <class Record>
bool read_at(std::ifstream& file, std::streamoff offset, Record& record) {
    return file.seekg(offset).read(reinterpret_cast<char*>(&record), sizeof record).good();
}

enum class Linking : uint8_t { unknown, other_word_size, fixed, dynamic };

Linking linking_of(const fs::path& program) {
    std::ifstream file(program);
    ElfW(Ehdr) header{};
    if (!read_at(file, 0, header) || std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0)
        return Linking::unknown;
    if (header.e_ident[EI_CLASS] != (sizeof(void*) == 8 ? ELFCLASS64 : ELFCLASS32))
        return Linking::other_word_size;
    ElfW(Phdr) segment{};
    for (size_t index = 0; index < header.e_phnum; ++index) {
        if (!read_at(file, header.e_phoff + index * sizeof segment, segment))
            return Linking::unknown;
        if (segment.p_type == PT_INTERP) return Linking::dynamic;
    }
    // The loader can be run by name, and has no interpreter itself.
    return program.filename().string().starts_with("ld-") ? Linking::dynamic : Linking::fixed;
}

// Anything that gives the program a privilege, which makes the loader ignore LD_PRELOAD's paths.
const char* privilege_of(const fs::path& program) {
    struct stat file{};
    struct statvfs mount{};
    if (::stat(program.c_str(), &file) != 0 || ::statvfs(program.c_str(), &mount) != 0 ||
        (mount.f_flag & ST_NOSUID) || ::prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0) == 1)
        return nullptr;
    if ((file.st_mode & S_ISUID) && file.st_uid != ::getuid()) return "is set-uid";
    if ((file.st_mode & S_ISGID) && file.st_gid != ::getgid()) return "is set-gid";
    if (::getuid() != 0 && ::getxattr(program.c_str(), "security.capability", nullptr, 0) > 0)
        return "has file capabilities";
    return nullptr;
}

// An empty entry stands for the current folder.
std::vector<fs::path> folders_in(const char* list) {
    std::vector<fs::path> folders;
    std::istringstream entries(variable(list));
    for (std::string entry; std::getline(entries, entry, ':');)
        folders.emplace_back(entry.empty() ? "." : entry);
    return folders;
}

// Asks the dynamic loader, which runs none of the program's code for this.
fs::path linked_library(const fs::path& program) {
    Dl_info loader{};
    if (linking_of(program) != Linking::dynamic ||
        !::dladdr(reinterpret_cast<void*>(::getauxval(AT_BASE)), &loader))
        return {};
    const std::string list = outcome_of({loader.dli_fname, "--list", program}).output;
    const std::string lead = fmt::format("{} => ", kVerbsLibrary);
    const size_t line = list.find(lead);
    if (line == list.npos) return {};
    const size_t start = line + lead.size();
    return list.substr(start, list.find(" (0x", start) - start);
}

}  // namespace

std::optional<fs::path> find_program(const std::string& name) {
    if (name.find('/') != name.npos)
        return is_executable(name) ? std::optional<fs::path>(name) : std::nullopt;
    for (const fs::path& folder : folders_in("PATH"))
        if (is_executable(folder / name)) return folder / name;
    return std::nullopt;
}

std::optional<Obstacle> find_obstacle(const fs::path& program) {
    const fs::path file = interpreter_or_self(program);
    const auto obstacle = [&](const char* cause, const char* fix) {
        return Obstacle{
            fmt::format("{} {}, so it cannot see uroce's devices", quote(file.string()), cause),
            fix};
    };
    if (const char* privilege = privilege_of(file))
        return obstacle(privilege,
                        "run a plain copy of it, or gain the privilege first, as in "
                        "`sudo uroce run -- PROGRAM`");
    const Linking linking = linking_of(file);
    if (linking == Linking::fixed)
        return obstacle("is statically linked",
                        "link it dynamically, unless it only starts other programs");
    if (linking == Linking::other_word_size)
        return obstacle("has another word size than uroce", "build both for one architecture");
    return std::nullopt;
}

// An interpreter or a wrapper has no libibverbs yet, but tends to find the one of its environment.
fs::path find_stock_library(const fs::path& program) {
    std::error_code ignored;
    const fs::path file = fs::canonical(interpreter_or_self(program), ignored);
    std::vector<fs::path> candidates{linked_library(file),
                                     file.parent_path() / "../lib" / kVerbsLibrary};
    for (const fs::path& folder : folders_in("LD_LIBRARY_PATH"))
        candidates.push_back(folder / kVerbsLibrary);
    for (const fs::path& folder : folders_in("PATH"))
        candidates.push_back(folder / "../lib" / kVerbsLibrary);
    for (const fs::path& candidate : candidates)
        if (fs::exists(candidate, ignored) && linking_of(candidate) != Linking::other_word_size)
            return fs::canonical(candidate, ignored);
    return {};
}

}  // namespace uroce::cli
