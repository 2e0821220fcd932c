// A QP's program, which posts and polls through the verbs library's own ring code.
#pragma once

#include <cstring>

#include "support/rig.hpp"
#include "verbs/completion_ring.hpp"
#include "verbs/receive_ring.hpp"
#include "verbs/send_ring.hpp"

namespace uroce::test {

// Stands in for the library's Context.
struct Host {
    template <class... Args>
    int fail_verb(int error, fmt::format_string<Args...> format, const Args&... args) {
        fail(error, "{}", fmt::vformat(format, fmt::make_format_args(args...)));
    }
    static void scatter(const abi::Cqe& entry) {
        std::memcpy(reinterpret_cast<void*>(entry.target.address), entry.payload, entry.byte_len);
    }
    // The library knows only some regions.
    bool gather(const ibv_sge& sge, uint8_t* to) {
        if ((sge.lkey >> 8) % 4 == 0) return false;
        ++pieces_copied;
        std::ranges::copy(bytes_of(sge), to);
        return true;
    }

    uint64_t pieces_copied = 0;
};

class Receives : public verbs::ReceiveRing<Host> {
public:
    Receives(Host& host, const abi::Ring& ring, Kind kind) {
        open(host, kind, {test::ReceiveRing::kMostSges, test::ReceiveRing::kMostSges});
        adopt(ring, {ring.capacity(), ring.capacity()});
    }

    void post(uint64_t wr_id, Sges sges) {
        ibv_recv_wr wr{wr_id, nullptr, sges.data(), static_cast<int>(sges.size())};
        ibv_recv_wr* next = &wr;
        add(next);
        publish();
    }
};

class Program {
public:
    Program(Host& host, Node& node, QpOptions options)
        : endpoint(node.add_qp(with_cookie(options, this))),
          receives(host, endpoint.receives, Receives::Kind::of_a_qp),
          host_(host) {
        const ibv_qp_cap size{options.send_depth, 0, kMostSges, 0, Endpoint::kMostInline};
        sends.open(host, endpoint.qp.number, endpoint.sends, size, size);
        send_cq_.adopt(endpoint.send_cq.ring, options.cq_depth);
        receive_cq_.adopt(endpoint.receive_cq.ring, options.cq_depth);
    }
    Program(const Program&) = delete;

    // Adds to the batch as ibv_post_send does.
    void add(uint64_t wr_id, Work work) {
        ibv_send_wr wr{.wr_id = wr_id,
                       .sg_list = work.sges.data(),
                       .num_sge = static_cast<int>(work.sges.size()),
                       .opcode = work.opcode,
                       .send_flags = work.flags,
                       .imm_data = work.immediate};
        if (work.payload == Work::Payload::inlined) wr.send_flags |= IBV_SEND_INLINE;
        if (work.opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
            wr.wr.atomic = {work.remote.addr, work.compare, work.swap_or_add, work.remote.lkey};
        } else if (work.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
            wr.wr.atomic = {work.remote.addr, work.swap_or_add, 0, work.remote.lkey};
        } else {
            wr.wr.rdma = {work.remote.addr, work.remote.lkey};
        }
        sends.add(wr);
    }
    // Adds to the batch as the ibv_wr_* functions do.
    void build(uint64_t wr_id, const Work& work) {
        sends.begin(work.opcode, wr_id, work.flags);
        sends.wqe().immediate = work.immediate;
        sends.wqe().rdma = {work.remote.addr, work.remote.lkey, work.swap_or_add, work.compare};
        if (work.opcode == IBV_WR_ATOMIC_WRITE) {
            sends.set_atomic_write(&work.swap_or_add);
        } else if (work.opcode == abi::kWrFlush) {
            sends.set_flush(work.remote.length, abi::Feth::decode(work.immediate));
        } else if (work.payload == Work::Payload::inlined) {
            sends.set_inline(std::span(work.sges));
        } else {
            sends.set_sges(work.sges);
        }
    }
    void publish() {
        if (sends.publish_needs_doorbell(true)) endpoint.node.engine.on_doorbell(endpoint.qp);
    }

    // An entry's wr_id is the program's own.
    std::optional<abi::Cqe> poll_send() { return poll(send_cq_); }
    std::optional<abi::Cqe> poll_receive() { return poll(receive_cq_); }

    Endpoint& endpoint;
    verbs::SendRing<Host> sends;
    Receives receives;
    abi::CompletionCounts polled{};

private:
    static constexpr uint32_t kMostSges = 7;

    static QpOptions with_cookie(QpOptions options, Program* program) {
        options.cookie = reinterpret_cast<uint64_t>(program);
        return options;
    }
    std::optional<abi::Cqe> poll(verbs::CompletionRing<Program>& ring) {
        std::optional<abi::Cqe> polled_entry;
        if (ring.peek())
            ring.pop(host_, [&](const abi::Cqe& entry, uint64_t wr_id) {
                polled_entry.emplace(entry).wr_id = wr_id;
            });
        return polled_entry;
    }

    Host& host_;
    verbs::CompletionRing<Program> send_cq_;
    verbs::CompletionRing<Program> receive_cq_;
};

}  // namespace uroce::test
