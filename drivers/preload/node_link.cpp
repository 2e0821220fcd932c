#include "preload/node_link.hpp"

#include <pthread.h>

#include <array>
#include <cstdlib>
#include <mutex>
#include <optional>

#include "abi/socket.hpp"
#include "base/error.hpp"
#include "base/text.hpp"
#include "shim/uncancellable.hpp"

namespace uroce::preload {
namespace {

using shim::Uncancellable;

ino_t inode_of(int fd) {
    struct stat status{};
    return ::fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

// It has no destructor, since threads may use it while the process exits.
class Link {
public:
    Fd open_channel() {
        abi::OpenCmChannel command{};
        if (const char* device = std::getenv(abi::kDeviceVariable))
            set_text(command.device, device);
        const std::scoped_lock lock(mutex_);
        std::vector<Fd> received;
        exchange(command, {}, &received);
        if (received.empty()) fail(EPROTO, "the daemon sent no event channel");
        return std::move(received.front());
    }

    abi::CmResponse call(uint32_t code, const abi::CmArguments& arguments, uint32_t id,
                         std::span<const int> channels) {
        const std::scoped_lock lock(mutex_);
        if (const auto known = recall(code, arguments, id, channels.front())) return *known;
        if (slot(id).snapshot.id == id) slot(id) = {};
        const auto reply =
            exchange(abi::CmCommand{.code = code, .arguments = arguments}, channels, nullptr);
        if (reply.snapshot.id != 0) slot(reply.snapshot.id) = {channels.front(), reply.snapshot};
        return reply.response;
    }

    // The thread that held the lock may not exist in the child.
    void forget_parent() {
        disconnect();
        new (&mutex_) std::mutex;
    }

private:
    struct Remembered {
        int channel = 0;
        abi::CmSnapshot snapshot{};
    };

    Remembered& slot(uint32_t id) { return remembered_[id % remembered_.size()]; }

    std::optional<abi::CmResponse> recall(uint32_t code, const abi::CmArguments& arguments,
                                          uint32_t id, int channel) {
        const auto& [its_channel, snapshot] = slot(id);
        if (id == 0 || snapshot.id != id || its_channel != channel) return std::nullopt;
        if (code == RDMA_USER_CM_CMD_QUERY_ROUTE) return abi::CmResponse{.route = snapshot.route};
        if (code != RDMA_USER_CM_CMD_INIT_QP_ATTR) return std::nullopt;
        for (const ib_uverbs_qp_attr& qp : snapshot.qp) {
            if (qp.qp_state == arguments.init_qp_attr.qp_state && qp.qp_attr_mask != 0)
                return abi::CmResponse{.qp = qp};
        }
        return std::nullopt;
    }

    template <class Command>
    typename Command::Reply exchange(Command command, std::span<const int> sent,
                                     std::vector<Fd>* received) {
        if (!is_connected()) connect();
        if constexpr (requires { command.run; }) command.run = run_;
        try {
            return abi::call(socket_, command, sent, received);
        } catch (const Error& error) {
            if (error.code() != EPIPE && error.code() != ECONNRESET) throw;
            disconnect();
            fail(ENODEV, "the daemon has gone");
        }
    }

    // The program doesn't know of the socket, and may have closed it or reused its number.
    bool is_connected() const { return inode_ != 0 && inode_of(socket_) == inode_; }

    void connect() {
        try {
            socket_ = abi::connect_to(abi::socket_path_from_environment()).release();
        } catch (const Error& error) {
            if (error.code() != ENOENT && error.code() != ECONNREFUSED) throw;
            fail(ENODEV, "no daemon answers");
        }
        inode_ = inode_of(socket_);
        run_ = abi::run_from_environment();
    }

    void disconnect() {
        if (is_connected()) ::close(socket_);
        inode_ = 0;
        for (Remembered& entry : remembered_) entry.snapshot.id = 0;
    }

    std::mutex mutex_;
    int socket_ = 0;
    ino_t inode_ = 0;
    uint64_t run_ = 0;
    std::array<Remembered, 16> remembered_{};
};

constinit Link the_link;

Link& link() {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    ::pthread_once(&once,
                   [] { ::pthread_atfork(nullptr, nullptr, [] { the_link.forget_parent(); }); });
    return the_link;
}

}  // namespace

Fd open_cm_channel() {
    const Uncancellable uncancellable;
    return link().open_channel();
}

abi::CmResponse call_cm(uint32_t code, const abi::CmArguments& arguments, uint32_t id,
                        std::span<const int> channels) {
    const Uncancellable uncancellable;
    return link().call(code, arguments, id, channels);
}

}  // namespace uroce::preload
