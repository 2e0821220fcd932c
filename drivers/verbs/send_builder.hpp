// Writes send work requests, for both ibv_post_send and the ibv_wr_* functions.
#pragma once

#include <algorithm>
#include <cstring>
#include <span>

#include "verbs/objects.hpp"

namespace uroce::verbs {

// With the QP's send lock held. Functions that can fail return 0 or the error.
class SendBuilder {
public:
    explicit SendBuilder(Qp& qp) : qp_(qp) {}

    int check_state() const {
        if (qp_.qp_base.state < IBV_QPS_RTS)
            return refuse(EINVAL, "it is in {}, not yet RTS",
                          std::array{"RESET", "INIT", "RTR"}[qp_.qp_base.state]);
        if (qp_.owner->is_dead()) return EIO;
        return qp_.owner->consult(abi::Post::send);
    }

    // Starts the next request.
    int begin(uint32_t opcode, uint64_t wr_id, unsigned flags) {
        constexpr unsigned kPassedOn = IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED;
        if (opcode >= 32 || !(qp_.opcodes >> opcode & 1))
            return refuse(EINVAL, "its type has no opcode {}", opcode);
        const uint32_t capacity = qp_.sends.capacity();
        if (qp_.drafted - qp_.sends_freed.load(std::memory_order_acquire) >= capacity)
            return refuse(ENOMEM,
                          "all {} slots of its send queue are taken; only polling a signaled "
                          "completion frees them",
                          capacity);
        qp_.sends.prefetch_to_write(qp_.drafted);
        qp_.wr_ids[qp_.drafted++ & (capacity - 1)] = wr_id;
        wqe() = {.opcode = static_cast<uint8_t>(opcode),
                 .flags = static_cast<uint8_t>(flags & kPassedOn)};
        return 0;
    }
    void abandon_last() { --qp_.drafted; }

    abi::SendWqe& wqe() const {
        return *reinterpret_cast<abi::SendWqe*>(qp_.sends.slot(qp_.drafted - 1));
    }
    bool gathers() const {
        constexpr uint32_t kGathering = 1 << IBV_WR_SEND | 1 << IBV_WR_SEND_WITH_IMM |
                                        1 << IBV_WR_SEND_WITH_INV | 1 << IBV_WR_RDMA_WRITE |
                                        1 << IBV_WR_RDMA_WRITE_WITH_IMM;
        return kGathering >> wqe().opcode & 1;
    }

    int set_sges(std::span<const ibv_sge> sges) const {
        if (sges.size() > qp_.capacities.max_send_sge)
            return refuse(EINVAL, "num_sge is {}, above max_send_sge {}",
                          static_cast<int>(sges.size()), qp_.capacities.max_send_sge);
        abi::SendWqe& request = wqe();
        auto* list = reinterpret_cast<ibv_sge*>(&request + 1);
        uint64_t length = 0;
        for (const ibv_sge& sge : sges) length += (*list++ = sge).length;
        request.sge_count = sges.size();
        request.length = std::min<uint64_t>(length, UINT32_MAX);

        // A fenced request must see what an earlier READ brings.
        if (sizeof request + sges.size_bytes() + length <= qp_.sends.stride() && gathers() &&
            !(request.flags & abi::kSendFence) && qp_.qp_base.state == IBV_QPS_RTS &&
            copy_payload(sges, reinterpret_cast<uint8_t*>(list)))
            request.flags |= abi::kSendCarriesPayload;
        return 0;
    }

    // Takes ibv_sge or ibv_data_buf.
    template <class Buffer>
    int set_inline(std::span<const Buffer> buffers) const {
        abi::SendWqe& request = wqe();
        uint64_t length = 0;
        for (const Buffer& buffer : buffers)
            length += std::min<uint64_t>(buffer.length, UINT32_MAX);
        if (length > qp_.capacities.max_inline_data || !gathers())
            return refuse(EINVAL, "{} bytes are inline; max_inline_data is {}", length,
                          gathers() ? qp_.capacities.max_inline_data : 0);
        auto* to = reinterpret_cast<uint8_t*>(&request + 1);
        for (const Buffer& buffer : buffers)
            to = std::copy_n(reinterpret_cast<const uint8_t*>(buffer.addr), buffer.length, to);
        request.length = length;
        request.flags |= abi::kSendCarriesPayload;
        return 0;
    }

    int set_destination(ibv_ah* verbs, uint32_t qpn, uint32_t qkey) const {
        if (!verbs) return refuse(EINVAL, "a datagram has no address handle");
        const Ah& ah = ours<Ah>(verbs);
        if (ah.context != qp_.qp_base.context || ah.pd_handle != qp_.qp_base.pd->handle)
            return refuse(EINVAL, "the address handle belongs to another PD");
        wqe().datagram = {ah.key, qpn, qkey};
        return 0;
    }

    int set_bind(const ibv_mw* window, uint32_t new_key, const ibv_mw_bind_info& info,
                 ibv_mw_type meant_for) const {
        if (!window || window->type != meant_for)
            return refuse(EINVAL, "this way of binding is for windows of type {}", int{meant_for});
        wqe().immediate = new_key;
        wqe().bind = {info.addr,    info.length,          info.mr ? info.mr->lkey : 0,
                      window->rkey, info.mw_access_flags, meant_for};
        return 0;
    }

    void publish_and_unlock() const {
        const bool any = qp_.drafted != qp_.posted;
        const bool ring = any && qp_.sends.publish_needs_doorbell(qp_.posted = qp_.drafted);
        qp_.send_lock.unlock();
        if (ring) qp_.owner->ring(qp_.worker, qp_.qp_base.qp_num);
    }

private:
    bool copy_payload(std::span<const ibv_sge> sges, uint8_t* to) const {
        for (const ibv_sge& sge : sges) {
            const uint8_t* from = qp_.owner->find_readable(sge);
            if (!from) return false;
            to = std::copy_n(from, sge.length, to);
        }
        return true;
    }

    template <class... Args>
    [[gnu::cold, gnu::noinline]] int refuse(int error, fmt::format_string<Args...> format,
                                            Args&&... args) const {
        std::string reason;
        status_of([&] { reason = fmt::format(format, std::forward<Args>(args)...); });
        return qp_.owner->refuse(error, "post send to QP {}: {}", qp_.qp_base.qp_num, reason);
    }

    Qp& qp_;
};

}  // namespace uroce::verbs
