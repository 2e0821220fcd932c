#include "preload/node.hpp"

#include <fcntl.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cstring>

#include "base/error.hpp"
#include "preload/node_link.hpp"
#include "preload/node_wait.hpp"
#include "shim/interpose.hpp"
#include "shim/saved_errno.hpp"
#include "shim/uncancellable.hpp"

namespace uroce::preload {
namespace {

constexpr const char* kNodePath = "/dev/infiniband/rdma_cm";

// What the node must know of a command to pass it on.
struct Shape {
    size_t least_size;  // older programs lack the last fields of some
    uint32_t id = 0;
    uint64_t response = 0;
    size_t response_size = 0;
    size_t least_response_size = response_size;
};

Shape shape_of(uint32_t code, const abi::CmArguments& in) {
    const auto plain = [](const auto& command) { return Shape{sizeof command, command.id}; };
    const auto answered = [](const auto& command, size_t size) {
        return Shape{sizeof command, command.id, command.response, size};
    };
    constexpr size_t kNumber = sizeof(uint32_t);
    switch (code) {
    case RDMA_USER_CM_CMD_CREATE_ID:
        return {sizeof in.create_id, 0, in.create_id.response, kNumber};
    case RDMA_USER_CM_CMD_DESTROY_ID:
    case RDMA_USER_CM_CMD_LEAVE_MCAST: return answered(in.destroy, kNumber);
    case RDMA_USER_CM_CMD_MIGRATE_ID: return answered(in.migrate, kNumber);
    case RDMA_USER_CM_CMD_JOIN_IP_MCAST: return answered(in.join, kNumber);
    case RDMA_USER_CM_CMD_INIT_QP_ATTR: return answered(in.init_qp_attr, sizeof(ib_uverbs_qp_attr));
    case RDMA_USER_CM_CMD_QUERY_ROUTE:
        return {sizeof in.query, in.query.id, in.query.response, sizeof(rdma_ucm_query_route_resp),
                offsetof(rdma_ucm_query_route_resp, ibdev_index)};
    case RDMA_USER_CM_CMD_GET_EVENT:
        return {sizeof in.get_event, 0, in.get_event.response, sizeof(rdma_ucm_event_resp),
                offsetof(rdma_ucm_event_resp, reserved)};
    case RDMA_USER_CM_CMD_CONNECT: return {offsetof(rdma_ucm_connect, ece), in.connect.id};
    case RDMA_USER_CM_CMD_ACCEPT: return {offsetof(rdma_ucm_accept, ece), in.accept.id};
    case RDMA_USER_CM_CMD_BIND_IP: return plain(in.bind);
    case RDMA_USER_CM_CMD_RESOLVE_IP: return plain(in.resolve_address);
    case RDMA_USER_CM_CMD_RESOLVE_ROUTE: return plain(in.resolve_route);
    case RDMA_USER_CM_CMD_LISTEN: return plain(in.listen);
    case RDMA_USER_CM_CMD_REJECT: return plain(in.reject);
    case RDMA_USER_CM_CMD_DISCONNECT: return plain(in.disconnect);
    case RDMA_USER_CM_CMD_SET_OPTION: return {sizeof(rdma_ucm_set_option), in.set_option.id};
    case RDMA_USER_CM_CMD_NOTIFY: return plain(in.notify);
    case abi::kCmResolveIbService: return plain(in.resolve_service);
    case abi::kCmWriteEvent: return plain(in.write_event);
    // librdmacm tries one of the AF_IB commands when it starts, and then does without them all.
    default: fail(code < abi::kCmWriteEvent ? ENOSYS : EINVAL, "no such command");
    }
}

// This asks the kernel, past our own stat.
dev_t real_node_number() {
    const shim::SavedErrno saved_errno;
    struct stat status{};
    ::syscall(SYS_newfstatat, AT_FDCWD, kNodePath, &status, 0);
    return status.st_rdev;
}

void inline_option_value(abi::CmSetOption& command) {
    const auto* value = reinterpret_cast<const uint8_t*>(command.optval);
    if (!value && command.optlen != 0) fail(EFAULT, "the option has no value");
    std::copy_n(value, std::min<size_t>(command.optlen, sizeof command.value), command.value);
}

OpenFile channel_to_leave(const rdma_ucm_migrate_id& command) {
    const OpenFile file(static_cast<int>(command.fd));
    if (!file) fail(ENOENT, "the id's channel is closed");
    if (file.mode() != abi::kCmChannelMode) fail(EINVAL, "the descriptor is no event channel");
    return file;
}

// Returns 0, or the errno value of a wait that ended without an event.
int execute(const OpenFile& channel, std::span<const std::byte> written) {
    rdma_ucm_cmd_hdr header;
    if (written.size() < sizeof header) fail(EINVAL, "the header is cut short");
    std::memcpy(&header, written.data(), sizeof header);
    if (written.size() < sizeof header + header.in) fail(EINVAL, "the command is cut short");
    abi::CmArguments arguments{};
    std::memcpy(&arguments, written.data() + sizeof header,
                std::min<size_t>(header.in, sizeof arguments));

    const Shape shape = shape_of(header.cmd, arguments);
    if (header.in < shape.least_size) fail(EINVAL, "the command is too small");
    if (header.out < shape.least_response_size) fail(ENOSPC, "the response has too little room");
    if (shape.response_size != 0 && shape.response == 0) fail(EFAULT, "the response has no place");
    if (header.cmd == RDMA_USER_CM_CMD_SET_OPTION) inline_option_value(arguments.set_option);

    abi::CmResponse response;
    if (header.cmd == RDMA_USER_CM_CMD_GET_EVENT) {
        if (const int error = wait_for_event(channel, response)) return error;
    } else if (header.cmd == RDMA_USER_CM_CMD_MIGRATE_ID) {
        response =
            call_cm(header.cmd, arguments, shape.id, channel, channel_to_leave(arguments.migrate));
    } else {
        response = call_cm(header.cmd, arguments, shape.id, channel);
    }
    if (shape.response_size != 0) {
        std::memcpy(reinterpret_cast<void*>(shape.response), &response,
                    std::min<size_t>(header.out, shape.response_size));
    }
    return 0;
}

// Lets the unwinding of a cancelled thread through.
template <class Action>
ssize_t with_errno(int errno_on_success, Action action) {
    int code = ENOMEM;
    try {
        const ssize_t result = action();
        if (result >= 0) errno = errno_on_success;
        return result;
    } catch (const Error& error) {
        code = error.code();
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
    }
    errno = code;
    return -1;
}

}  // namespace

bool is_cm_node(const char* path) { return path && std::strcmp(path, kNodePath) == 0; }

int open_cm_node(int flags) {
    const shim::Uncancellable uncancellable;
    return with_errno(errno, [&] {
        Fd channel = open_cm_channel();
        ::fcntl(channel.get(), F_SETFL, flags & O_NONBLOCK);
        if (!(flags & O_CLOEXEC)) ::fcntl(channel.get(), F_SETFD, 0);
        return channel.release();
    });
}

void disguise_cm_channel(struct stat& status) {
    if (status.st_mode != abi::kCmChannelMode) return;
    status.st_mode = S_IFCHR | 0666;
    // Where the kernel has the node too, librdmacm insists on its number.
    status.st_rdev = real_node_number();
}

// A channel is the wrong end of a pipe to write to, so only a write that has failed costs anything.
UROCE_INTERPOSE(ssize_t, write, (int fd, const void* data, size_t size)) {
    const int errno_before = errno;
    const ssize_t result = next_write(fd, data, size);
    if (result >= 0 || errno != EBADF) return result;
    const OpenFile file(fd);
    if (file.mode() != abi::kCmChannelMode) return result;
    return with_errno(errno_before, [&]() -> ssize_t {
        if (!data) fail(EFAULT, "the command has no place");
        errno = execute(file, {static_cast<const std::byte*>(data), size});
        return errno == 0 ? static_cast<ssize_t>(size) : -1;
    });
}

}  // namespace uroce::preload
