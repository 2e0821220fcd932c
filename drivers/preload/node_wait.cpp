#include "preload/node_wait.hpp"

#include <poll.h>
#include <pthread.h>

#include <array>
#include <atomic>

#include "base/error.hpp"
#include "preload/node_link.hpp"
#include "shim/signals.hpp"

namespace uroce::preload {
namespace {

// A system call keeps its file open, whatever becomes of the descriptor. A wait here is several
// calls, so it works on a descriptor of its own.
class HeldChannel {
public:
    explicit HeldChannel(const OpenFile& channel) : original_(channel) {
        for (Record& record : records_) {
            // One that names us already is left from a wait that a signal handler jumped out of.
            const HeldChannel* holder = nullptr;
            if (!record.holder.compare_exchange_strong(holder, this) && holder != this) continue;
            record_ = &record;
            break;
        }
        record_->copy.close();
        record_->copy = channel.duplicate();
    }
    HeldChannel(const HeldChannel&) = delete;
    ~HeldChannel() {
        std::exchange(record_->copy, {}).close();
        record_->holder = nullptr;
    }

    // The program's own descriptor serves if there was no room for ours, or it has closed ours.
    // Nothing if both are gone.
    const OpenFile* get() const {
        if (record_->copy.is_still_open()) return &record_->copy;
        return original_.is_still_open() ? &original_ : nullptr;
    }

    // Otherwise a child would keep its parent's ids alive, with no way to let go of them.
    static void close_all_in_child() {
        for (Record& record : records_) std::exchange(record.copy, {}).close();
    }

private:
    struct Record {
        std::atomic<const HeldChannel*> holder;
        OpenFile copy;
    };

    static std::array<Record, 256> records_;

    const OpenFile& original_;
    Record unlisted_{};
    Record* record_ = &unlisted_;
};

constinit std::array<HeldChannel::Record, 256> HeldChannel::records_{};

[[gnu::constructor]] void close_held_channels_on_fork() {
    ::pthread_atfork(nullptr, nullptr, HeldChannel::close_all_in_child);
}

bool is_empty_and_nonblocking(const OpenFile& channel) {
    pollfd status{channel.fd(), POLLIN};
    return (::fcntl(channel.fd(), F_GETFL) & O_NONBLOCK) && ::poll(&status, 1, 0) == 0;
}

}  // namespace

int wait_for_event(const OpenFile& channel, abi::CmResponse& response) {
    // Programs ask this in their polling loops, so it must be cheap.
    if (is_empty_and_nonblocking(channel)) return EAGAIN;
    const HeldChannel held(channel);
    if (!held.get()) fail(EBADF, "the channel is closed");
    while (const OpenFile* file = held.get()) {
        char token = 0;
        const ssize_t size = ::read(file->fd(), &token, 1);
        if (size == 0) fail(ENODEV, "the daemon has gone");
        if (size < 0 && errno != EBADF) return errno;
        file = held.get();
        if (!file) break;
        try {
            response = call_cm(RDMA_USER_CM_CMD_GET_EVENT, {}, 0, *file);
            return 0;
        } catch (const Error& error) {
            // Another thread took the event or destroyed its id, or closed the descriptor.
            if (error.code() != EAGAIN && file->is_still_open()) throw;
        }
    }
    shim::wait_for_interruption();
    return EINTR;
}

}  // namespace uroce::preload
