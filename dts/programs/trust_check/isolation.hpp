// A client that reaches for what is not its own.
#pragma once

#include <linux/sched.h>
#include <sys/syscall.h>

#include <set>

#include "base/mapping.hpp"
#include "rig.hpp"

namespace trust_check {

inline void foreign_keys() {
    Pair pair;
    const End victim;
    const auto& [us, peer, stamp] = pair;
    const Pd other_pd = alloc_pd(peer.context.get());
    const Mr in_other_pd = reg_mr(other_pd.get(), victim.region->addr, End::kSize);
    pair.require_working();
    for (const size_t size : {size_t{8}, End::kSize}) {
        for (const ibv_sge theirs : {victim.first(size), part_of(in_other_pd, 0, size)}) {
            for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
                pair.run(opcode, us.first(size), theirs, IBV_WC_REM_ACCESS_ERR, "a foreign R_Key");
                pair.run(opcode, theirs, peer.first(size), IBV_WC_LOC_PROT_ERR, "a foreign L_Key");
            }
            receive_into(peer.qp, theirs);
            pair.run(IBV_WR_SEND, us.first(size), {}, IBV_WC_REM_OP_ERR, "a foreign receive");
        }
    }
    require(is_all(victim.bytes.data(), End::kSize, 0xab), "the victim's memory is as it was");
    require(is_all(us.bytes.data(), End::kSize, stamp) && peer.bytes == us.bytes,
            "none of the victim's memory was read");
}

inline void foreign_handles() {
    const RawClient client;
    const Fd not_memory(::open("/proc/self/comm", O_RDWR));
    require(client.is_refused(abi::OpenDevice{}, std::array{not_memory.get()}),
            "another file is not taken for memory");
    require(client.is_refused(abi::JoinContext{}), "a context needs its token");
    require(client.is_refused(abi::MapChunk{}), "queues need a context");
    client.open();
    for (abi::Handle handle = 0; handle < 64; ++handle) {
        require(client.is_refused(abi::Destroy{handle}) &&
                    client.is_refused(abi::QueryQp{handle}) &&
                    client.is_refused(abi::ModifyQp{handle, IBV_QP_STATE, {IBV_QPS_ERR}}) &&
                    client.is_refused(abi::ResizeCq{handle, 1}) &&
                    client.is_refused(abi::RegisterRegion{.pd = handle, .length = 1}) &&
                    client.is_refused(abi::MapChunk{handle + 1}),
                "a new context has no objects");
    }
}

inline void fresh_numbers() {
    const Pair pair;
    const End& peer = pair.peer;
    const ibv_sge stale = part_of(peer.add(peer.region->addr, kPage), 0, 8);
    std::set<uint32_t> keys{stale.lkey >> 8};
    std::set<uint32_t> qpns;
    for (int i = 0; i < 500; ++i) {
        require(keys.insert(peer.add(peer.region->addr, kPage)->rkey >> 8).second, "a key is new");
        require(qpns.insert(create_qp(peer.pd.get(), peer.cq.get())->qp_num).second,
                "a QPN is new");
    }
    const Mr successor = peer.add(peer.region->addr, kPage);
    pair.run(IBV_WR_RDMA_WRITE, pair.us.first(8), stale, IBV_WC_REM_ACCESS_ERR, "a stale key");
}

inline void fresh_memory() {
    for (int round = 0; round < 3; ++round) {
        const RawClient client;
        client.open();
        for (const uint64_t length : {kPage, 64 * kPage, kPage, 64 * kPage}) {
            const auto [handle, place] = client.call(abi::AllocDeviceMemory{length});
            std::vector<Fd> files;
            const uint64_t size = client.call(abi::MapChunk{place.chunk}, {}, &files).size;
            const uroce::Mapping chunk(files.at(0).get(), size);
            require(is_all(chunk.data() + place.offset, size - place.offset, 0),
                    "new memory is blank");
            require(::ftruncate(files[0].get(), 0) != 0, "shared memory cannot shrink");
            std::fill_n(chunk.data() + place.offset, length, 0xab);
            client.call(abi::Destroy{handle});
        }
    }
}

// Where a program and its successor both have memory.
inline void* const kFixedAddress = reinterpret_cast<void*>(0x2000'0000'0000);

inline void succeed(const Fd& line) {
    const uint8_t* page = map(kPage, kFixedAddress);
    say(line);
    hear(line);
    require(is_all(page, kPage, 0), "the successor's memory is untouched");
}

// A child registers memory and makes way for a successor, while we keep its connection open.
inline void write_to_successor(const std::function<void(const Fd&)>& leave,
                               const std::function<pid_t(pid_t, const Fd&)>& replace) {
    const Line line;
    const pid_t child = spawn([&] {
        const End end;
        const Mr region = end.add(map(kPage, kFixedAddress), kPage);
        connect(end.qp.get(), hear<Endpoint>(line.child), kPath);
        say(line.child, end.endpoint());
        say(line.child, part_of(region, 0, kPage));
        say(line.child, '\0', std::array{end.context->cmd_fd});
        hear(line.child);
        leave(line.child);
    });
    const End us;
    say(line.parent, us.endpoint());
    // Short, since the last WRITE gets no answer.
    connect(us.qp.get(), hear<Endpoint>(line.parent), {.mtu = kPath.mtu, .timeout = 15});
    const auto target = hear<ibv_sge>(line.parent);
    const abi::Message connection = abi::receive_message(line.parent.get());
    post(us.qp, IBV_WR_RDMA_WRITE, us.first(kPage), target);
    expect(us.cq, IBV_WC_SUCCESS, "a WRITE to the first program");
    ::usleep(1000);
    say(line.parent);

    const pid_t successor = replace(child, line.child);
    hear(line.parent);
    post(us.qp, IBV_WR_RDMA_WRITE, us.first(kPage), target);
    expect(us.cq, IBV_WC_RETRY_EXC_ERR, "a WRITE to its successor");
    say(line.parent);
    require(wait_status(successor) == 0, "the successor is content");
}

inline void after_exec() {
    write_to_successor(
        [](const Fd& line) {
            ::execl("/proc/self/exe", "trust-check", "succeed", std::to_string(line.get()).c_str(),
                    nullptr);
            check(-1, "exec");
        },
        [](pid_t child, const Fd&) { return child; });
}

// Needs to be root in a PID namespace of its own.
inline void after_pid_reuse() {
    write_to_successor(
        [](const Fd&) { ::_exit(0); },
        [](pid_t child, const Fd& line) {
            wait_status(child);
            clone_args same_pid{.exit_signal = SIGCHLD,
                                .set_tid = reinterpret_cast<uint64_t>(&child),
                                .set_tid_size = 1};
            if (check(::syscall(SYS_clone3, &same_pid, sizeof same_pid), "reuse a PID") == 0)
                ::_exit(status_of([&] { succeed(line); }));
            return child;
        });
}

}  // namespace trust_check
