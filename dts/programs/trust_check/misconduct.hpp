// A client that writes garbage, or neglects its queues.
#pragma once

#include <linux/userfaultfd.h>
#include <sys/syscall.h>

#include <fstream>
#include <random>

#include "rig.hpp"

namespace trust_check {

inline std::vector<std::span<uint64_t>> shared_queues() {
    std::vector<std::span<uint64_t>> found;
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
        if (!line.contains("uroce-queues")) continue;
        const auto address = [&](size_t at) {
            return reinterpret_cast<uint64_t*>(std::stoull(line.substr(at), nullptr, 16));
        };
        found.emplace_back(address(0), address(line.find('-') + 1));
    }
    require(!found.empty(), "the queues are mapped");
    return found;
}

// Overwrites doorbells, indices, requests and completions while they are in use. Nothing here
// polls or cleans up, because the library trusts its own memory.
inline void ring_garbage() {
    std::mt19937_64 random(1);
    for (int round = 0; round < 12; ++round) {
        const uint64_t seed = random();
        const pid_t child = spawn([&] {
            random.seed(seed);
            const Pair pair;
            for (int i = 0; i < 64; ++i) {
                receive_into(pair.peer.qp, pair.peer.first(End::kSize));
                post(pair.us.qp, IBV_WR_SEND, pair.us.first(End::kSize));
            }
            // Small numbers pass for indices and lengths. The last pass leaves nothing sensible.
            for (const uint64_t mask : {0x0000'007f'0000'007fUL, 0x0101'0101'0101'0101UL, ~0UL}) {
                for (const std::span<uint64_t> words : shared_queues())
                    for (uint64_t& word : words.first(192 * kPage / sizeof(uint64_t)))
                        if (mask == ~0UL || random() % 8 == 0) word = random() & mask;
                ::usleep(2000);
            }
            // With every bell rung, the worker has to look at this QP too.
            ibv_qp_attr attributes{};
            ibv_qp_init_attr created{};
            while (attributes.qp_state != IBV_QPS_ERR) {
                for (const std::span<uint64_t> words : shared_queues())
                    std::ranges::fill(words.first(192 * kPage / sizeof(uint64_t)),
                                      ~0UL << 16 | 0x7fff);
                for (const std::span<uint64_t> words : shared_queues())
                    std::ranges::fill(words.first(sizeof(abi::Doorbell) / sizeof(uint64_t)), ~0UL);
                must(ibv_query_qp(pair.us.qp.get(), &attributes, IBV_QP_STATE, &created), "query");
            }
            if (round == 0) hold();
            ::_exit(0);
        });
        require(wait_status(child) == 0, "the QP fails, and its program lives");
    }
}

inline void socket_garbage() {
    std::mt19937 random(1);
    const auto noise = [&](size_t size) {
        std::vector<std::byte> bytes(size);
        for (std::byte& byte : bytes) byte = std::byte(random() % 4 == 0 ? random() : random() % 2);
        return bytes;
    };
    for (const size_t size : {1UL, 7UL, 8UL, 100UL, abi::kMaxMessageSize + 100}) {
        const RawClient client;
        std::vector<std::byte> bytes = noise(size);
        bytes[0] = std::byte{0xff};
        check(::send(client.socket.get(), bytes.data(), size, 0), "send");
        require(abi::receive_message(client.socket.get()).header.code == EPROTO,
                "noise is refused");
        require(::recv(client.socket.get(), bytes.data(), 1, 0) == 0, "noise ends the connection");
    }

    // The commands before `report` manage the device, and so may rightly disturb others.
    const RawClient client;
    client.open();
    const std::vector<int> descriptors(abi::kMaxDescriptors, STDIN_FILENO);
    const auto answer = [&](uint32_t op, size_t size) {
        abi::send_message(client.socket.get(), op, noise(size),
                          std::span(descriptors).first(size % 2 ? 0 : random() % 20));
        return abi::receive_message(client.socket.get()).header.code;
    };
    for (auto op = static_cast<uint32_t>(abi::Op::report); op < 64; ++op) {
        if (abi::Op{op} == abi::Op::close_context) continue;
        size_t size = 1;
        while (answer(op, size) == EPROTO) size += size == 1 ? 3 : 4;
        for (int i = 0; i < 20; ++i) answer(op, size);
    }
    client.call(abi::AllocPd{});

    const RawClient deaf;
    const abi::MessageHeader header{.code = static_cast<uint32_t>(abi::Op::query_port)};
    while (::send(deaf.socket.get(), &header, sizeof header, MSG_NOSIGNAL) > 0) {
    }
    require(errno == EPIPE || errno == ECONNRESET, "a client that reads no reply is dropped");
}

inline void unread_events() {
    constexpr unsigned kEvents = 1000;  // several times what a socket holds
    const End end;
    const auto break_down = [&](const Qp& qp) {
        connect(qp.get(), end.endpoint(), kPath);
        move_to(qp, IBV_QPS_ERR);
    };
    break_down(end.qp);
    for (unsigned i = 0; i < kEvents; ++i) {
        must(ibv_req_notify_cq(end.cq.get(), 0), "arm a CQ");
        receive_into(end.qp, end.first(1));
        expect(end.cq, IBV_WC_WR_FLUSH_ERR, "a receive");
        // The event follows the completion, and the worker answers only after both.
        move_to(end.qp, IBV_QPS_ERR);
    }
    const Srq srq = create_srq(end.pd.get(), 1);
    std::vector<Qp> qps;
    while (qps.size() < kEvents)
        break_down(qps.emplace_back(
            create_qp(end.pd.get(), end.cq.get(), IBV_QPT_RC, {1, 0, 1}, srq.get())));
    hold();
    for (unsigned i = 0; i < kEvents; ++i) {
        ibv_cq* cq = nullptr;
        void* context = nullptr;
        must(ibv_get_cq_event(end.channel.get(), &cq, &context), "get a CQ event");
        ibv_ack_cq_events(cq, 1);
        await_event(end.context.get(), IBV_EVENT_QP_LAST_WQE_REACHED);
    }
}

inline void cq_overrun() {
    Pair pair;
    const End& us = pair.us;
    const Cq small = create_cq(us.context.get(), 4);
    const Qp sender = create_qp(us.pd.get(), small.get(), IBV_QPT_RC, {64, 1, 1, 1});
    const Qp target = create_qp(pair.peer.pd.get(), pair.peer.cq.get());
    connect_pair(sender.get(), target.get(), kPath);
    for (int i = 0; i < 64; ++i) post(sender, IBV_WR_RDMA_WRITE, us.first(8), pair.peer.first(8));
    await_event(us.context.get(), IBV_EVENT_CQ_ERR);
    await_event(us.context.get(), IBV_EVENT_QP_FATAL);
    hold();
    pair.require_working();
}

// O_NONBLOCK belongs to the open file, which the client shares with the daemon.
inline void blocking_userfaultfd() {
    const auto open = [] {
        return Fd(check(::syscall(SYS_userfaultfd, UFFD_USER_MODE_ONLY), "open a userfaultfd"));
    };
    const Fd events = open(), probe = open();
    const RawClient client;
    client.open(std::array{events.get(), probe.get()});
    require(::fcntl(events.get(), F_GETFL) & O_NONBLOCK, "the daemon uses the userfaultfd");
    check(::fcntl(events.get(), F_SETFL, 0), "make a userfaultfd block");
    // The daemon looks for events first, and there are none.
    client.call(abi::BeginChange{.pages = {kPage, 2 * kPage}});
    hold();
}

}  // namespace trust_check
