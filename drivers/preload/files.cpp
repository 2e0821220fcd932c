// The C library's calls that take a path, and fstat.
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/types.h>

#include <cstdarg>

#include "preload/node.hpp"
#include "preload/redirect.hpp"
#include "shim/interpose.hpp"

namespace uroce::preload {
namespace {

// Every form of open comes here. `open` is the caller's own form, taking the path.
template <class Open>
int open_path(const char* path, int flags, Open open) {
    return is_cm_node(path) ? open_cm_node(flags) : open(Redirected(path).get());
}

// Every form of fstat comes here, with the C library's result.
int finish_fstat(int result, struct stat* status) {
    if (result == 0) disguise_cm_channel(*status);
    return result;
}

bool takes_mode(int flags) { return (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE; }

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses)
#define OPEN(name, parameters, arguments)                                                       \
    UROCE_INTERPOSE(int, name, parameters) {                                                    \
        va_list rest;                                                                           \
        va_start(rest, flags);                                                                  \
        const mode_t mode = takes_mode(flags) ? va_arg(rest, mode_t) : 0;                       \
        va_end(rest);                                                                           \
        return open_path(path, flags, [&](const char* path) { return next_##name arguments; }); \
    }

#define CHECKED_OPEN(name, parameters, arguments)                                               \
    UROCE_INTERPOSE(int, name, parameters) {                                                    \
        return open_path(path, flags, [&](const char* path) { return next_##name arguments; }); \
    }

#define FSTAT(name)                                             \
    UROCE_INTERPOSE(int, name, (int fd, struct stat* status)) { \
        return finish_fstat(next_##name(fd, status), status);   \
    }

#define REDIRECT(Result, name, parameters, arguments) \
    UROCE_INTERPOSE(Result, name, parameters) {       \
        const Redirected redirected(path);            \
        path = redirected.get();                      \
        return next_##name arguments;                 \
    }

// Programs built before glibc 2.33 call these, with a version of struct stat first.
#define OLD_STAT(name, current, parameters, arguments) \
    UROCE_EXPORT_AS(int, name, parameters) { return our_##current arguments; }
// NOLINTEND(bugprone-macro-parentheses)

// clang-format off
OPEN(open, (const char* path, int flags, ...), (path, flags, mode))
OPEN(open64, (const char* path, int flags, ...), (path, flags, mode))
OPEN(openat, (int at, const char* path, int flags, ...), (at, path, flags, mode))
OPEN(openat64, (int at, const char* path, int flags, ...), (at, path, flags, mode))
CHECKED_OPEN(__open_2, (const char* path, int flags), (path, flags))
CHECKED_OPEN(__open64_2, (const char* path, int flags), (path, flags))
CHECKED_OPEN(__openat_2, (int at, const char* path, int flags), (at, path, flags))
CHECKED_OPEN(__openat64_2, (int at, const char* path, int flags), (at, path, flags))
REDIRECT(void*, fopen, (const char* path, const char* mode), (path, mode))
REDIRECT(void*, fopen64, (const char* path, const char* mode), (path, mode))

REDIRECT(void*, opendir, (const char* path), (path))
REDIRECT(int, scandir, (const char* path, void* list, void* keep, void* order), (path, list, keep, order))
REDIRECT(int, scandir64, (const char* path, void* list, void* keep, void* order), (path, list, keep, order))
REDIRECT(int, chdir, (const char* path), (path))

FSTAT(fstat)
FSTAT(fstat64)
REDIRECT(int, stat, (const char* path, void* status), (path, status))
REDIRECT(int, stat64, (const char* path, void* status), (path, status))
REDIRECT(int, lstat, (const char* path, void* status), (path, status))
REDIRECT(int, lstat64, (const char* path, void* status), (path, status))
REDIRECT(int, fstatat, (int at, const char* path, void* status, int flags), (at, path, status, flags))
REDIRECT(int, fstatat64, (int at, const char* path, void* status, int flags), (at, path, status, flags))
REDIRECT(int, statx, (int at, const char* path, int flags, unsigned mask, void* status), (at, path, flags, mask, status))
OLD_STAT(__fxstat, fstat, (int, int fd, struct stat* status), (fd, status))
OLD_STAT(__fxstat64, fstat64, (int, int fd, struct stat* status), (fd, status))
OLD_STAT(__xstat, stat, (int, const char* path, void* status), (path, status))
OLD_STAT(__xstat64, stat64, (int, const char* path, void* status), (path, status))
OLD_STAT(__lxstat, lstat, (int, const char* path, void* status), (path, status))
OLD_STAT(__lxstat64, lstat64, (int, const char* path, void* status), (path, status))
OLD_STAT(__fxstatat, fstatat, (int, int at, const char* path, void* status, int flags), (at, path, status, flags))
OLD_STAT(__fxstatat64, fstatat64, (int, int at, const char* path, void* status, int flags), (at, path, status, flags))

REDIRECT(int, access, (const char* path, int mode), (path, mode))
REDIRECT(int, eaccess, (const char* path, int mode), (path, mode))
REDIRECT(int, euidaccess, (const char* path, int mode), (path, mode))
REDIRECT(int, faccessat, (int at, const char* path, int mode, int flags), (at, path, mode, flags))
REDIRECT(ssize_t, getxattr, (const char* path, const char* name, void* value, size_t size), (path, name, value, size))
REDIRECT(ssize_t, lgetxattr, (const char* path, const char* name, void* value, size_t size), (path, name, value, size))
REDIRECT(ssize_t, listxattr, (const char* path, char* list, size_t size), (path, list, size))
REDIRECT(ssize_t, llistxattr, (const char* path, char* list, size_t size), (path, list, size))

REDIRECT(ssize_t, readlink, (const char* path, char* target, size_t size), (path, target, size))
REDIRECT(ssize_t, readlinkat, (int at, const char* path, char* target, size_t size), (at, path, target, size))
REDIRECT(ssize_t, __readlink_chk, (const char* path, char* target, size_t size, size_t room), (path, target, size, room))
REDIRECT(char*, realpath, (const char* path, char* resolved), (path, resolved))
REDIRECT(char*, __realpath_chk, (const char* path, char* resolved, size_t room), (path, resolved, room))
REDIRECT(char*, canonicalize_file_name, (const char* path), (path))
// clang-format on

}  // namespace uroce::preload
