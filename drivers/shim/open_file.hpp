// Descriptors in a process whose program may close any of them, even one that it doesn't know of,
// and then get the same number for another file.
//
// Nothing here allocates or changes errno.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <utility>

#include "base/fd.hpp"
#include "shim/saved_errno.hpp"

namespace uroce::shim {

// The shims' own descriptors keep clear of the low numbers, which the program expects to get from
// open, and of the standard streams, which it may write to even if it has closed them.
inline Fd duplicate_aside(int fd) {
    constexpr int kHighNumber = 200;
    const SavedErrno saved_errno;
    const int copy = ::fcntl(fd, F_DUPFD_CLOEXEC, kHighNumber);
    return Fd(copy >= 0 ? copy : ::fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
}

// Leaves it where it is if there is no room.
inline Fd move_aside(Fd file) {
    Fd copy = duplicate_aside(file.get());
    return std::move(copy ? copy : file);
}

// A descriptor, and the file that it had when this was made.
class OpenFile {
public:
    constexpr OpenFile() = default;
    explicit OpenFile(int fd) {
        const SavedErrno saved_errno;
        struct stat status;
        // This asks the kernel, past our own fstat. TSan would also take the C library's for a use
        // of the file, and report a race with a thread that is closing that number.
        if (::syscall(SYS_fstat, fd, &status) != 0) return;
        fd_ = fd;
        mode_ = status.st_mode;
        device_ = status.st_dev;
        inode_ = status.st_ino;
    }

    explicit operator bool() const { return fd_ >= 0; }
    int fd() const { return fd_; }
    mode_t mode() const { return mode_; }
    bool is_file(dev_t device, ino_t inode) const {
        return *this && device_ == device && inode_ == inode;
    }
    bool is_same_file(const OpenFile& other) const { return is_file(other.device_, other.inode_); }
    bool is_still_open() const { return *this && is_same_file(OpenFile(fd_)); }

    // A descriptor for our own use, or none.
    OpenFile duplicate() const {
        const OpenFile copy(duplicate_aside(fd_).release());
        if (is_same_file(copy)) return copy;
        copy.close();
        return {};
    }

    // Unlike the C library's, it is no cancellation point.
    void close() const {
        if (is_still_open()) ::syscall(SYS_close, fd_);
    }

private:
    int fd_ = -1;
    mode_t mode_ = 0;
    dev_t device_ = 0;
    ino_t inode_ = 0;
};

// Owns a descriptor for as long as the program leaves it alone.
class OwnedFile : public OpenFile {
public:
    OwnedFile() = default;
    explicit OwnedFile(Fd file) : OpenFile(file.release()) {}
    OwnedFile(const OwnedFile&) = delete;
    OwnedFile& operator=(OwnedFile&& other) noexcept {
        std::swap<OpenFile>(*this, other);
        return *this;
    }
    ~OwnedFile() { close(); }
};

}  // namespace uroce::shim
