#pragma once

#include <sys/socket.h>

#include <atomic>

#include "base/fd.hpp"
#include "base/time.hpp"
#include "dma/address_space.hpp"

namespace uroce::dma {

// Reaches another process with process_vm_readv and process_vm_writev where that gives it nothing
// that it lacks, and otherwise through the /proc/self/mem that it opened itself.
class ProcessMemory final : public AddressSpace {
public:
    // Throws if neither way can read the byte at `probe_address`. A PID of 0 is unknown.
    ProcessMemory(const ucred& process, Fd memory_file, uint64_t probe_address);

    size_t transfer(Direction direction, std::span<const iovec> local,
                    std::span<const iovec> remote) override;

    size_t force(Direction direction, iovec local, iovec remote) override;
    bool exists() override;
    // process_vm_writev moves a word with one instruction. The file goes through the kernel's
    // memcpy, which on many CPUs stores 8 bytes twice: as the first word and as the last.
    bool takes_single_stores() const override { return by_pid_; }

    // Whether the process has every right that the daemon has.
    bool is_trusted() const { return trusted_; }

    // Makes every later transfer fail, since the PID may come to mean another process.
    void revoke() { revoked_ = true; }

private:
    bool can_read();
    bool is_same_program();
    size_t transfer_by_file(Direction direction, std::span<const iovec> local,
                            std::span<const iovec> remote) const;

    pid_t pid_;
    Fd file_;
    uint64_t probe_address_;
    const bool trusted_;
    std::atomic<bool> by_pid_;
    std::atomic<Time> vouched_until_{};
    std::atomic<bool> revoked_ = false;
};

}  // namespace uroce::dma
