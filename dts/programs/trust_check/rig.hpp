// What the cases share.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <algorithm>
#include <functional>
#include <iostream>
#include <span>
#include <vector>

#include "../verbs.hpp"
#include "abi/commands.hpp"
#include "abi/socket.hpp"

namespace trust_check {

using namespace verbs;
using namespace std::chrono_literals;
namespace abi = uroce::abi;
using uroce::check;
using uroce::fail;
using uroce::Fd;

constexpr size_t kPage = 4096;
constexpr Path kPath{.mtu = IBV_MTU_4096, .timeout = 18};

inline void require(bool holds, std::string_view claim) {
    if (!holds) fail(EINVAL, "not true: {}", claim);
}

// Lets the test look at the daemon, or do something to it.
inline void hold() {
    fmt::print("holding\n");
    std::cin.ignore(kPage, '\n');
}

inline uint8_t* map(size_t size, void* at = nullptr, int flags = MAP_PRIVATE | MAP_ANONYMOUS,
                    int file = -1) {
    void* pages =
        ::mmap(at, size, PROT_READ | PROT_WRITE, flags | (at ? MAP_FIXED_NOREPLACE : 0), file, 0);
    check(pages == MAP_FAILED ? -1 : 0, "map memory");
    return static_cast<uint8_t*>(pages);
}

inline bool is_all(const uint8_t* bytes, size_t size, uint8_t value) {
    return std::all_of(bytes, bytes + size, [&](uint8_t byte) { return byte == value; });
}

inline ibv_sge part_of(const Mr& region, size_t offset, size_t length) {
    return {reinterpret_cast<uint64_t>(region->addr) + offset, static_cast<uint32_t>(length),
            region->lkey};
}

inline void post(const Qp& qp, ibv_wr_opcode opcode, ibv_sge local, ibv_sge remote = {}) {
    ibv_send_wr request{.sg_list = &local,
                        .num_sge = 1,
                        .opcode = opcode,
                        .send_flags = IBV_SEND_SIGNALED,
                        .wr = {.rdma = {remote.addr, remote.lkey}}};
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) request.wr.atomic = {remote.addr, 1, 0, remote.lkey};
    post_send(qp.get(), request);
}

inline void receive_into(const Qp& qp, ibv_sge buffer) {
    post_receive(qp.get(), {.sg_list = &buffer, .num_sge = 1});
}

inline void expect(const Cq& cq, ibv_wc_status wanted, std::string_view what) {
    const ibv_wc_status status = wait_completion(cq.get()).status;
    if (status != wanted)
        fail(EINVAL, "{} ended with '{}', not '{}'", what, ibv_wc_status_str(status),
             ibv_wc_status_str(wanted));
}

inline void await_event(ibv_context* context, ibv_event_type wanted) {
    for (ibv_async_event event{};
         must(ibv_get_async_event(context, &event), "get an event"), true;) {
        ibv_ack_async_event(&event);
        if (event.event_type == wanted) return;
    }
}

inline void move_to(const Qp& qp, ibv_qp_state state) {
    ibv_qp_attr attributes{.qp_state = state};
    must(ibv_modify_qp(qp.get(), &attributes, IBV_QP_STATE), "change a QP's state");
}

// A context of its own, which the daemon treats as it would another program's.
struct End {
    static constexpr size_t kSize = 16 * kPage;

    Mr add(void* address, size_t size, int access = kAllAccess) const {
        return reg_mr(pd.get(), address, size, access);
    }
    ibv_sge first(size_t length) const { return part_of(region, 0, length); }
    Endpoint endpoint() const { return {query_gid(context.get(), 0), qp->qp_num}; }

    Context context = open_device();
    Pd pd = alloc_pd(context.get());
    Channel channel = create_channel(context.get());
    Cq cq = create_cq(context.get(), 1024, channel.get());
    std::vector<uint8_t> bytes = std::vector<uint8_t>(kSize, 0xab);
    Mr region = add(bytes.data(), kSize);
    Qp qp = create_qp(pd.get(), cq.get(), IBV_QPT_RC, {128, 128, 1, 1, 0});
};

struct Pair {
    Pair() { reconnect(); }
    void reconnect() const {
        for (const End* end : {&us, &peer}) move_to(end->qp, IBV_QPS_RESET);
        connect_pair(us.qp.get(), peer.qp.get(), kPath);
    }
    // Runs one operation of ours, and recovers if it is meant to fail.
    void run(ibv_wr_opcode opcode, ibv_sge local, ibv_sge remote, ibv_wc_status status,
             std::string_view what) const {
        post(us.qp, opcode, local, remote);
        expect(us.cq, status, what);
        if (status != IBV_WC_SUCCESS) reconnect();
    }
    void require_working() {
        std::ranges::fill(us.bytes, ++stamp);
        run(IBV_WR_RDMA_WRITE, us.first(End::kSize), peer.first(0), IBV_WC_SUCCESS, "a good WRITE");
        require(peer.bytes == us.bytes, "a good WRITE lands");
    }

    End us;
    End peer;
    uint8_t stamp = 0;
};

// A client that gives the daemon's commands by itself.
struct RawClient {
    void open(std::span<const int> userfaults = {}) const {
        static const char probe = 0;
        const Fd memory(::open("/proc/self/mem", O_RDWR));
        std::vector sent{memory.get()};
        sent.insert(sent.end(), userfaults.begin(), userfaults.end());
        call(abi::OpenDevice{.process = {.probe_address = reinterpret_cast<uint64_t>(&probe)}},
             sent);
    }
    template <class Command>
    typename Command::Reply call(const Command& command, std::span<const int> sent = {},
                                 std::vector<Fd>* received = nullptr) const {
        return abi::call(socket.get(), command, sent, received);
    }
    template <class Command>
    bool is_refused(const Command& command, std::span<const int> sent = {}) const try {
        call(command, sent);
        return false;
    } catch (const uroce::Error& error) {
        if (error.code() == ECONNRESET) throw;
        return true;
    }

    Fd socket = abi::connect_to(abi::socket_path_from_environment());
};

inline int status_of(const std::function<void()>& body) try {
    body();
    return 0;
} catch (const std::exception& error) {
    fmt::print(stderr, "trust-check: {}\n", error.what());
    return 1;
}

inline pid_t spawn(const std::function<void()>& body) {
    const pid_t child = check(::fork(), "fork");
    if (child == 0) ::_exit(status_of(body));
    return child;
}

inline int wait_status(pid_t child) {
    int status = 0;
    check(::waitpid(child, &status, 0), "wait for a child");
    return status;
}

// Messages between a parent and its children.
struct Line {
    Line() {
        int ends[2];
        check(::socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends), "make a socket pair");
        parent = Fd(ends[0]);
        child = Fd(ends[1]);
    }
    Fd parent;
    Fd child;
};

template <class T = char>
void say(const Fd& end, const T& value = {}, std::span<const int> descriptors = {}) {
    abi::send_message(end.get(), 0, std::as_bytes(std::span(&value, 1)), descriptors);
}

template <class T = char>
T hear(const Fd& end) {
    T value{};
    abi::receive_message(end.get()).body.copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
}

}  // namespace trust_check
