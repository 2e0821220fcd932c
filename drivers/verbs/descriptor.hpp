#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "base/fd.hpp"

namespace uroce::verbs {

// For a number that another thread may be opening or closing. TSan takes the C library's fstat for
// a use of the file, and would report a race in a correct program.
inline bool peek_at(int number, struct stat& status) {
    return ::syscall(SYS_fstat, number, &status) == 0;
}

// Which open file a number meant. A program may close any descriptor, and its number is soon
// another's.
class FileIdentity {
public:
    FileIdentity() = default;
    explicit FileIdentity(int number) : number_(number), inode_(inode_of(number)) {}

    int number() const { return number_; }
    bool still_holds() const { return inode_ != Inode() && inode_of(number_) == inode_; }

private:
    using Inode = std::pair<dev_t, ino_t>;
    static Inode inode_of(int number) {
        struct stat status{};
        return peek_at(number, status) ? Inode(status.st_dev, status.st_ino) : Inode();
    }

    int number_ = -1;
    Inode inode_;
};

// Owns a descriptor for as long as the program leaves it alone.
class GuestFd : public FileIdentity {
public:
    GuestFd() = default;
    explicit GuestFd(Fd file) : FileIdentity(file.release()) {}
    GuestFd(const GuestFd&) = delete;
    GuestFd& operator=(GuestFd&& other) noexcept {
        std::swap<FileIdentity>(*this, other);
        return *this;
    }
    ~GuestFd() { close(); }

    void close() const {
        if (still_holds()) ::close(number());
    }
};

}  // namespace uroce::verbs
