#pragma once

#include <fcntl.h>
#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <utility>

#include "base/error.hpp"
#include "base/fd.hpp"

namespace uroce {

// Memory to share with a program, which cannot resize it.
inline Fd make_shared_memory(const char* name, size_t size, int seals = F_SEAL_SEAL) {
    constexpr std::string_view kAction = "make shared memory";
    Fd file(check(::memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING), kAction));
    check(::ftruncate(file.get(), static_cast<off_t>(size)), kAction);
    check(::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | seals), kAction);
    return file;
}

// Owns a shared mapping of a whole file.
class Mapping {
public:
    Mapping() = default;
    Mapping(int fd, size_t size, int rights = PROT_READ | PROT_WRITE) : size_(size) {
        void* address = ::mmap(nullptr, size, rights, MAP_SHARED, fd, 0);
        if (address == MAP_FAILED) check(-1, "map shared memory");
        data_ = static_cast<uint8_t*>(address);
    }
    Mapping(Mapping&& other) noexcept
        : data_(std::exchange(other.data_, nullptr)), size_(other.size_) {}
    Mapping& operator=(Mapping&& other) noexcept {
        std::swap(data_, other.data_);
        std::swap(size_, other.size_);
        return *this;
    }
    ~Mapping() {
        if (data_) ::munmap(data_, size_);
    }

    // It may move.
    void grow(size_t size) {
        void* address = ::mremap(data_, size_, size, MREMAP_MAYMOVE);
        if (address == MAP_FAILED) check(-1, "map shared memory");
        data_ = static_cast<uint8_t*>(address);
        size_ = size;
    }

    uint8_t* data() const { return data_; }
    template <class T>
    T& as() const {
        return *reinterpret_cast<T*>(data_);
    }
    size_t size() const { return size_; }

private:
    uint8_t* data_ = nullptr;
    size_t size_ = 0;
};

}  // namespace uroce
