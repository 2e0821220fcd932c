#include "preload/node_link.hpp"

#include <pthread.h>

#include <array>
#include <atomic>
#include <mutex>

#include "abi/socket.hpp"
#include "base/error.hpp"
#include "base/text.hpp"
#include "shim/reply_page.hpp"
#include "shim/signals.hpp"
#include "shim/uncancellable.hpp"

namespace uroce::preload {
namespace {

using shim::DeferredSignals;

// A mutex that is free in a forked child, before any fork handler has run and if none does.
class ProcessMutex {
public:
    bool try_lock() {
        const pid_t self = ::getpid();
        return holder_.exchange(self) != self;
    }
    void lock() {
        while (!try_lock()) holder_.wait(::getpid());
    }
    // The process of the thread that holds it.
    pid_t holder() const { return holder_; }
    void unlock() {
        holder_ = 0;
        holder_.notify_one();
    }

private:
    std::atomic<pid_t> holder_ = 0;
};

// It has no destructor, since threads may use it while the process exits.
class Link {
public:
    Fd open_channel() {
        abi::OpenCmChannel command{};
        set_text(command.device, abi::setting(abi::kDeviceVariable));
        DeferredSignals deferred;
        const auto lock = deferred.lock(mutex_);
        std::vector<Fd> received;
        exchange(command, {}, &received, deferred);
        if (received.empty()) fail(EPROTO, "the daemon sent no event channel");
        return std::move(received.front());
    }

    abi::CmResponse call(uint32_t code, const abi::CmArguments& arguments, uint32_t id,
                         const OpenFile& channel, std::optional<OpenFile> old_channel) {
        DeferredSignals deferred;
        const auto lock = deferred.lock(mutex_);
        if (process_ != mutex_.holder()) disconnect();
        if (const auto known = recall(code, arguments, id, channel)) return *known;
        if (slot(id).snapshot.id == id) slot(id) = {};
        const int channels[] = {channel.fd(), old_channel.value_or(channel).fd()};
        const auto reply = exchange(abi::CmCommand{.code = code, .arguments = arguments},
                                    {channels, old_channel ? 2U : 1U}, nullptr, deferred);
        if (reply.snapshot.id != 0) slot(reply.snapshot.id) = {channel, reply.snapshot};
        return reply.response;
    }

    // In a new PID namespace, a child can have its parent's number.
    void forget_parent() {
        if (process_ != 0) disconnect();
        mutex_.unlock();
    }

private:
    struct Remembered {
        OpenFile channel;
        abi::CmSnapshot snapshot{};
    };

    Remembered& slot(uint32_t id) { return remembered_[id % remembered_.size()]; }

    std::optional<abi::CmResponse> recall(uint32_t code, const abi::CmArguments& arguments,
                                          uint32_t id, const OpenFile& channel) {
        const auto& [its_channel, snapshot] = slot(id);
        if (id == 0 || snapshot.id != id || !its_channel.is_same_file(channel)) return std::nullopt;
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
                                     std::vector<Fd>* received, DeferredSignals& deferred) {
        if (process_ != mutex_.holder() || !socket_.is_still_open()) {
            deferred.before_blocking();
            connect();
        } else if (!reply_page_) {
            // Not as the first command, which is told why the daemon refuses a connection.
            deferred.before_blocking();
            reply_page_ = new Mapping(shim::open_reply_page(socket_.fd()));
        }
        if constexpr (requires { command.run; }) command.run = run_;
        try {
            return abi::call(
                {socket_.fd(), reply_page_ ? shim::page_in(*reply_page_) : nullptr, &deferred},
                command, sent, received);
        } catch (const Error& error) {
            if (error.code() != EPIPE && error.code() != ECONNRESET) throw;
            disconnect();
            fail(ENODEV, "the daemon has gone");
        }
    }

    void connect() {
        disconnect();
        try {
            Fd socket = abi::connect_to(abi::socket_path_from_environment());
            socket_ = OpenFile(shim::move_aside(std::move(socket)).release());
        } catch (const Error& error) {
            if (error.code() != ENOENT && error.code() != ECONNREFUSED) throw;
            fail(ENODEV, "no daemon answers");
        }
        process_ = ::getpid();
        delete std::exchange(reply_page_, nullptr);
        run_ = abi::run_from_environment();
    }

    void disconnect() {
        std::exchange(socket_, {}).close();
        process_ = 0;
        for (Remembered& entry : remembered_) entry.snapshot.id = 0;
    }

    ProcessMutex mutex_;
    OpenFile socket_;
    Mapping* reply_page_ = nullptr;
    pid_t process_ = 0;  // the one that connected
    uint64_t run_ = 0;
    std::array<Remembered, 16> remembered_{};
};

constinit Link the_link;

[[gnu::constructor]] void forget_link_on_fork() {
    ::pthread_atfork(nullptr, nullptr, [] { the_link.forget_parent(); });
}

}  // namespace

Fd open_cm_channel() {
    const shim::Uncancellable uncancellable;
    return the_link.open_channel();
}

abi::CmResponse call_cm(uint32_t code, const abi::CmArguments& arguments, uint32_t id,
                        const OpenFile& channel, std::optional<OpenFile> old_channel) {
    const shim::Uncancellable uncancellable;
    return the_link.call(code, arguments, id, channel, old_channel);
}

}  // namespace uroce::preload
