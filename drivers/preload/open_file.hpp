#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

namespace uroce::preload {

// A descriptor, and the file that it had when this was made. The program may close any descriptor,
// even one that it doesn't know of, and then get the same number for another file.
// Nothing here changes errno or is a cancellation point.
class OpenFile {
public:
    constexpr OpenFile() = default;
    explicit OpenFile(int fd) {
        const int saved_errno = errno;
        struct stat status;
        // This asks the kernel, past our own fstat.
        if (::syscall(SYS_fstat, fd, &status) == 0) {
            fd_ = fd;
            mode_ = status.st_mode;
            device_ = status.st_dev;
            inode_ = status.st_ino;
        }
        errno = saved_errno;
    }

    explicit operator bool() const { return fd_ >= 0; }
    int fd() const { return fd_; }
    mode_t mode() const { return mode_; }
    bool is_same_file(const OpenFile& other) const {
        return *this && device_ == other.device_ && inode_ == other.inode_;
    }
    bool is_still_open() const { return *this && is_same_file(OpenFile(fd_)); }

    // A descriptor for our own use, or none. It keeps clear of the low numbers, which the program
    // expects to get from open, and of the standard streams even if they are closed.
    OpenFile duplicate() const {
        const int saved_errno = errno;
        int fd = ::fcntl(fd_, F_DUPFD_CLOEXEC, kHighNumber);
        if (fd < 0) fd = ::fcntl(fd_, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
        errno = saved_errno;
        OpenFile copy(fd);
        if (!is_same_file(copy)) copy.close();
        return copy;
    }

    void close() {
        if (is_still_open()) ::syscall(SYS_close, fd_);
        *this = {};
    }

private:
    static constexpr int kHighNumber = 200;

    int fd_ = -1;
    mode_t mode_ = 0;
    dev_t device_ = 0;
    ino_t inode_ = 0;
};

}  // namespace uroce::preload
