// One end's verbs objects, behind either the classic or the extended interface.
#pragma once

#include <poll.h>

#include "exchange.hpp"
#include "plan.hpp"

namespace verbs_check {

using verbs::must;

class Queues {
public:
    // Connects each QP to the peer's.
    Queues(const Options& options, ibv_context* context, uint8_t* region, Exchange& exchange)
        : options_(options),
          shape_(options.shape),
          region_(region),
          pd_(verbs::alloc_pd(context)),
          mr_(verbs::reg_mr(pd_.get(), region, Layout(shape_).size())) {
        if (options.events) channel_ = verbs::create_channel(context);
        create_cq(context);
        if (options.srq)
            srq_ = verbs::create_srq(pd_.get(), shape_.qps * shape_.depth, shape_.sges);
        while (qps_.size() < shape_.qps) qps_.push_back(create_qp(context));
        connect(context, exchange);
        if (channel_) arm();
    }

    uint32_t qpn(uint32_t qp) const { return qps_[qp]->qp_num; }
    uint32_t peer_qpn(uint32_t qp) const { return peers_[qp].qpn; }

    void post_receive(uint32_t qp, uint64_t id, const Buffer& buffer) const {
        std::vector<ibv_sge> sges = sges_of(buffer);
        verbs::post_receive(qps_[qp].get(),
                            {.wr_id = id, .sg_list = sges.data(), .num_sge = int(sges.size())});
    }

    // Posts the operations as one list, with ids that count up.
    void post_sends(uint32_t qp, uint64_t first_id, std::span<const Operation> operations) const {
        std::vector<std::vector<ibv_sge>> sges;
        std::vector<ibv_send_wr> requests;
        for (const Operation& operation : operations) {
            sges.push_back(sges_of(operation.local));
            requests.push_back(request_for(qp, first_id++, operation, sges.back()));
        }
        if (options_.extended) return post_extended(ibv_qp_to_qp_ex(qps_[qp].get()), requests);
        for (size_t i = 1; i < requests.size(); ++i) requests[i - 1].next = &requests[i];
        verbs::post_send(qps_[qp].get(), requests.front());
    }

    std::span<ibv_wc> poll(std::span<ibv_wc> room) const {
        if (options_.extended) return poll_extended(room);
        return room.first(
            uroce::check(ibv_poll_cq(cq_.get(), int(room.size()), room.data()), "poll"));
    }

    // Call it when the CQ is empty. A lost event makes it fail.
    void wait_for_completions() const {
        if (!channel_) return static_cast<void>(sched_yield());
        pollfd readable{.fd = channel_->fd, .events = POLLIN};
        const int ready = ::poll(&readable, 1, int(options_.patience) * 1000);
        if (ready < 0 && errno == EINTR) return;
        if (uroce::check(ready, "wait for an event") == 0) fail(ETIMEDOUT, "no event came");
        ibv_cq* cq = nullptr;
        void* cq_context = nullptr;
        must(ibv_get_cq_event(channel_.get(), &cq, &cq_context), "get an event");
        if (cq != cq_.get()) fail(EBADMSG, "an event names an unknown CQ");
        ibv_ack_cq_events(cq, 1);
        arm();
    }

private:
    struct Region {
        uint64_t address;
        uint64_t key;
    };

    void arm() const { must(ibv_req_notify_cq(cq_.get(), 0), "arm the CQ"); }

    void create_cq(ibv_context* context) {
        const uint32_t entries = 2 * shape_.qps * shape_.depth;
        if (!options_.extended) {
            cq_ = verbs::create_cq(context, int(entries), channel_.get());
            return;
        }
        ibv_cq_init_attr_ex attributes{.cqe = entries,
                                       .channel = channel_.get(),
                                       .wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM |
                                                   IBV_WC_EX_WITH_QP_NUM | IBV_WC_EX_WITH_SRC_QP};
        extended_cq_ = must(ibv_create_cq_ex(context, &attributes), "create an extended CQ");
        cq_.reset(ibv_cq_ex_to_cq(extended_cq_));
    }

    verbs::Qp create_qp(ibv_context* context) const {
        const auto type = static_cast<ibv_qp_type>(shape_.type);
        const ibv_qp_cap capacity{shape_.depth, shape_.depth, shape_.sges, shape_.sges,
                                  shape_.max_inline};
        if (!options_.extended)
            return verbs::create_qp(pd_.get(), cq_.get(), type, capacity, srq_.get());
        // These flags are numbered as the opcodes are.
        const uint32_t closing = type == IBV_QPT_UC ? IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM : 0;
        ibv_qp_init_attr_ex attributes{
            .send_cq = cq_.get(),
            .recv_cq = cq_.get(),
            .srq = srq_.get(),
            .cap = capacity,
            .qp_type = type,
            .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            .pd = pd_.get(),
            .send_ops_flags = shape_.opcodes | closing};
        return verbs::Qp(must(ibv_create_qp_ex(context, &attributes), "create an extended QP"));
    }

    void connect(ibv_context* context, Exchange& exchange) {
        constexpr uint32_t kLastPsn = 0xffffff;
        verbs::Path path{.gid_index = int(options_.gid_index),
                         .mtu = static_cast<ibv_mtu>(shape_.mtu),
                         .timeout = uint8_t(options_.ack_timeout)};
        const ibv_gid gid = verbs::query_gid(context, path.gid_index);
        Random random = Random(shape_.seed).branch(exchange.is_client());
        std::vector<verbs::Endpoint> ours;
        ours.reserve(shape_.qps);
        // Every other QP's PSN soon wraps.
        for (uint32_t qp = 0; qp < shape_.qps; ++qp)
            ours.push_back({gid, qpn(qp), kLastPsn - random.up_to(qp % 2 ? kLastPsn : 100)});
        peers_ = exchange.trade_all(ours);
        peer_region_ = exchange.trade(Region{reinterpret_cast<uintptr_t>(region_), mr_->rkey});
        for (uint32_t qp = 0; qp < shape_.qps; ++qp) {
            path.psn = ours[qp].psn;
            verbs::connect(qps_[qp].get(), peers_[qp], path);
        }
        if (shape_.type == IBV_QPT_UD) ah_ = verbs::create_ah(pd_.get(), peers_.front().gid, path);
    }

    std::vector<ibv_sge> sges_of(const Buffer& buffer) const {
        std::vector<ibv_sge> sges;
        for (const Buffer::Piece& piece : buffer.pieces())
            sges.push_back(
                {reinterpret_cast<uintptr_t>(region_ + piece.offset), piece.length, mr_->lkey});
        return sges;
    }

    ibv_send_wr request_for(uint32_t qp, uint64_t id, const Operation& operation,
                            std::span<ibv_sge> sges) const {
        ibv_send_wr request{.wr_id = id,
                            .sg_list = sges.data(),
                            .num_sge = int(sges.size()),
                            .opcode = operation.opcode,
                            .send_flags = operation.flags,
                            .imm_data = operation.immediate};
        const auto rkey = uint32_t(peer_region_.key);
        if (ah_) {
            request.wr.ud = {ah_.get(), peer_qpn(qp), verbs::kQkey};
        } else if (operation.is_atomic()) {
            request.wr.atomic = {peer_region_.address + Layout(shape_).counter(qp),
                                 operation.compare_or_add, operation.swap, rkey};
        } else {
            request.wr.rdma = {peer_region_.address + operation.remote.first_offset(), rkey};
        }
        return request;
    }

    void post_extended(ibv_qp_ex* qp, std::span<const ibv_send_wr> requests) const {
        ibv_wr_start(qp);
        for (const ibv_send_wr& request : requests) {
            qp->wr_id = request.wr_id;
            qp->wr_flags = request.send_flags;
            begin_extended(qp, request);
            const auto& datagram = request.wr.ud;
            if (ah_) ibv_wr_set_ud_addr(qp, datagram.ah, datagram.remote_qpn, datagram.remote_qkey);
            set_extended_data(qp, {request.sg_list, size_t(request.num_sge)});
        }
        must(ibv_wr_complete(qp), "post a send");
    }

    static void begin_extended(ibv_qp_ex* qp, const ibv_send_wr& request) {
        const auto& rdma = request.wr.rdma;
        const auto& atomic = request.wr.atomic;
        switch (request.opcode) {
        case IBV_WR_SEND: return ibv_wr_send(qp);
        case IBV_WR_SEND_WITH_IMM: return ibv_wr_send_imm(qp, request.imm_data);
        case IBV_WR_RDMA_WRITE: return ibv_wr_rdma_write(qp, rdma.rkey, rdma.remote_addr);
        case IBV_WR_RDMA_WRITE_WITH_IMM:
            return ibv_wr_rdma_write_imm(qp, rdma.rkey, rdma.remote_addr, request.imm_data);
        case IBV_WR_RDMA_READ: return ibv_wr_rdma_read(qp, rdma.rkey, rdma.remote_addr);
        case IBV_WR_ATOMIC_CMP_AND_SWP:
            return ibv_wr_atomic_cmp_swp(qp, atomic.rkey, atomic.remote_addr, atomic.compare_add,
                                         atomic.swap);
        default:
            return ibv_wr_atomic_fetch_add(qp, atomic.rkey, atomic.remote_addr, atomic.compare_add);
        }
    }

    static void set_extended_data(ibv_qp_ex* qp, std::span<const ibv_sge> sges) {
        if (!(qp->wr_flags & IBV_SEND_INLINE)) {
            if (sges.size() == 1)
                return ibv_wr_set_sge(qp, sges[0].lkey, sges[0].addr, sges[0].length);
            return ibv_wr_set_sge_list(qp, sges.size(), sges.data());
        }
        std::vector<ibv_data_buf> pieces;
        for (const ibv_sge& sge : sges)
            pieces.push_back({reinterpret_cast<void*>(sge.addr), sge.length});
        if (pieces.size() == 1) return ibv_wr_set_inline_data(qp, pieces[0].addr, pieces[0].length);
        ibv_wr_set_inline_data_list(qp, pieces.size(), pieces.data());
    }

    std::span<ibv_wc> poll_extended(std::span<ibv_wc> room) const {
        ibv_cq_ex* cq = extended_cq_;
        ibv_poll_cq_attr attributes{};
        int result = ibv_start_poll(cq, &attributes);
        size_t count = 0;
        while (result == 0) {
            room[count++] = {.wr_id = cq->wr_id,
                             .status = cq->status,
                             .opcode = ibv_wc_read_opcode(cq),
                             .byte_len = ibv_wc_read_byte_len(cq),
                             .imm_data = ibv_wc_read_imm_data(cq),
                             .qp_num = ibv_wc_read_qp_num(cq),
                             .src_qp = ibv_wc_read_src_qp(cq),
                             .wc_flags = ibv_wc_read_wc_flags(cq)};
            result = count < room.size() ? ibv_next_poll(cq) : ENOENT;
        }
        if (count > 0) ibv_end_poll(cq);
        if (result != ENOENT) must(result, "poll");
        return room.first(count);
    }

    const Options& options_;
    const Shape& shape_;
    uint8_t* region_;
    verbs::Pd pd_;
    verbs::Mr mr_;
    verbs::Channel channel_;
    verbs::Cq cq_;
    ibv_cq_ex* extended_cq_ = nullptr;
    verbs::Srq srq_;
    verbs::Ah ah_;
    std::vector<verbs::Qp> qps_;
    std::vector<verbs::Endpoint> peers_;
    Region peer_region_{};
};

}  // namespace verbs_check
