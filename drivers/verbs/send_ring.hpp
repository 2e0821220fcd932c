// The producing side of a send queue, for both ibv_post_send and the ibv_wr_* functions.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <span>
#include <string>

#include "abi/rings.hpp"
#include "abi/wr_opcodes.hpp"
#include "verbs/allowance.hpp"
#include "verbs/entry.hpp"
#include "verbs/memcheck.hpp"

namespace uroce::verbs {

// `Host` is the Context, or the simulation's stand-in. One thread posts at a time. Functions that
// can fail return 0 or the error.
template <class Host>
class SendRing {
public:
    void open(Host& host, uint32_t qpn, abi::Ring ring, const ibv_qp_cap& asked,
              const ibv_qp_cap& granted) {
        host_ = &host;
        qpn_ = qpn;
        ring_ = ring;
        wr_ids_ = std::make_unique_for_overwrite<uint64_t[]>(ring.capacity());
        slots_ = {asked.max_send_wr, granted.max_send_wr};
        sges_ = {asked.max_send_sge, granted.max_send_sge};
        inline_bytes_ = {asked.max_inline_data, granted.max_inline_data};
    }

    // Adds a whole request to the batch, or nothing. A datagram still needs its destination.
    int add(const ibv_send_wr& wr) {
        if (const uint32_t opcode = wr.opcode; opcode > IBV_WR_TSO)
            return abi::wr_opcode(opcode).send_ops_flag
                       ? fail_post(EINVAL, "opcode {} needs its ibv_wr_* function", opcode)
                       : fail_post(EINVAL, "the device has no opcode {}", opcode);
        if (const int error = begin(wr.opcode, wr.wr_id, wr.send_flags)) return error;
        const int error = fill_wqe(wr);
        if (error) abandon_last();
        return error;
    }

    // Starts the batch's next request. As on a ConnectX, an opcode that is wrong only for the QP's
    // type fails in its completion.
    int begin(uint32_t opcode, uint64_t wr_id, unsigned flags) {
        constexpr unsigned kPassedOn = IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED;
        const uint32_t taken = built_ - freed_.load(std::memory_order_acquire);
        if (!admits(slots_, taken + 1ULL, "outstanding requests", "max_send_wr"))
            return fail_post(ENOMEM,
                             "all {} slots of its send queue are taken; only polling a signaled "
                             "completion frees them",
                             slots_.granted());
        ring_.prefetch_to_write(built_);
        wr_id_at(built_++).store(wr_id, std::memory_order_relaxed);
        wqe() = {.opcode = static_cast<uint8_t>(opcode),
                 .flags = static_cast<uint8_t>(flags & kPassedOn)};
        return 0;
    }
    abi::SendWqe& wqe() const { return at(built_ - 1); }

    int set_sges(std::span<const ibv_sge> sges) {
        if (!admits(sges_, sges.size(), "SGEs", "max_send_sge"))
            return fail_post(EINVAL, "num_sge is {}, above max_send_sge {}",
                             static_cast<int>(sges.size()), sges_.granted());
        abi::SendWqe& request = wqe();
        ibv_sge* list = sges_of(request);
        uint64_t length = 0;
        for (const ibv_sge& sge : sges) length += (*list++ = sge).length;
        request.sge_count = sges.size();
        request.length = std::min<uint64_t>(length, UINT32_MAX);
        return 0;
    }

    // Takes ibv_sge or ibv_data_buf.
    template <class Buffer>
    int set_inline(std::span<const Buffer> buffers) {
        abi::SendWqe& request = wqe();
        uint64_t length = 0;
        for (const Buffer& buffer : buffers)
            length += std::min<uint64_t>(buffer.length, UINT32_MAX);
        if (!gathers(request) || !admits(inline_bytes_, length, "inline bytes", "max_inline_data"))
            return fail_post(EINVAL, "{} bytes are inline; max_inline_data is {}", length,
                             gathers(request) ? inline_bytes_.granted() : 0);
        auto* to = reinterpret_cast<uint8_t*>(&request + 1);
        for (const Buffer& buffer : buffers)
            to = std::copy_n(reinterpret_cast<const uint8_t*>(buffer.addr), buffer.length, to);
        request.length = length;
        request.flags |= abi::kSendInline;
        return 0;
    }

    int set_bind(const ibv_mw* window, uint32_t new_key, const ibv_mw_bind_info& info) {
        if (!window) return fail_post(EINVAL, "a bind has no window");
        wqe().immediate = new_key;
        wqe().bind = {info.addr,    info.length,          info.mr ? info.mr->lkey : 0,
                      window->rkey, info.mw_access_flags, window->type};
        return 0;
    }

    int set_atomic_write(const void* bytes) {
        wqe().length = sizeof(uint64_t);
        std::memcpy(&wqe().rdma.swap_or_add, bytes, sizeof(uint64_t));
        return 0;
    }

    int set_flush(size_t length, abi::Feth feth) {
        if (!feth.is_valid())
            return fail_post(EINVAL, "a FLUSH cannot have type {} and level {}", feth.type,
                             feth.level);
        wqe().immediate = feth.encode();
        // A region can be longer than a RETH can say.
        wqe().length = feth.level == abi::kFlushRegion ? 0 : std::min<size_t>(length, UINT32_MAX);
        return 0;
    }

    bool is_building() const { return built_ != posted_; }
    void abandon_last() { --built_; }
    void abandon_batch() { built_ = posted_; }

    // Hands the batch to the worker, and returns whether the doorbell must ring. `running` says
    // that the QP is in RTS, and so will start on it at once.
    bool publish_needs_doorbell(bool running) {
        if (!is_building()) return false;
        for (; posted_ != built_; ++posted_) inline_if_final(at(posted_), running);
        return ring_.publish_needs_doorbell(posted_);
    }

    // The rest is for whoever polls, under the CQ's lock.
    uint64_t wr_id(uint32_t index) const { return wr_id_at(index).load(std::memory_order_relaxed); }
    uint32_t freed() const { return freed_.load(std::memory_order_relaxed); }
    void free_before(uint32_t index) { freed_.store(index, std::memory_order_release); }
    bool has_outstanding() const { return ring_ && freed() != ring_.header().produced; }

    template <class... Args>
    [[gnu::cold, gnu::noinline]] int fail_post(int error, fmt::format_string<Args...> format,
                                               Args&&... args) const {
        std::string reason;
        status_of([&] { reason = fmt::format(format, std::forward<Args>(args)...); });
        return host_->fail_verb(error, "post send to QP {}: {}", qpn_, reason);
    }

private:
    // Only the daemon orders the post before the poll, which a race detector cannot see.
    std::atomic_ref<uint64_t> wr_id_at(uint32_t index) const {
        return std::atomic_ref(wr_ids_[index & (ring_.capacity() - 1)]);
    }

    static bool gathers(const abi::SendWqe& request) {
        return abi::wr_opcode(request.opcode).gathers;
    }
    static ibv_sge* sges_of(abi::SendWqe& request) {
        return reinterpret_cast<ibv_sge*>(&request + 1);
    }
    abi::SendWqe& at(uint32_t index) const {
        return *reinterpret_cast<abi::SendWqe*>(ring_.slot(index));
    }

    bool admits(Allowance& allowance, uint64_t used, const char* what, const char* field) {
        return allowance.admits(used, [&](uint32_t asked) {
            tolerate(*host_,
                     "post send to QP {}: {} {} are more than the {} of {} that was asked for",
                     qpn_, used, what, field, asked);
        });
    }

    int fill_wqe(const ibv_send_wr& wr) {
        abi::SendWqe& request = wqe();
        request.immediate = wr.imm_data;
        const std::span<const ibv_sge> sges(wr.sg_list, static_cast<unsigned>(wr.num_sge));
        const auto& atomic = wr.wr.atomic;
        switch (wr.opcode) {
        case IBV_WR_LOCAL_INV: return 0;
        case IBV_WR_BIND_MW: return set_bind(wr.bind_mw.mw, wr.bind_mw.rkey, wr.bind_mw.bind_info);
        case IBV_WR_ATOMIC_CMP_AND_SWP:
            request.rdma = {atomic.remote_addr, atomic.rkey, atomic.swap, atomic.compare_add};
            return set_atomic_result(sges);
        case IBV_WR_ATOMIC_FETCH_AND_ADD:
            request.rdma = {atomic.remote_addr, atomic.rkey, atomic.compare_add};
            return set_atomic_result(sges);
        default: request.rdma = {wr.wr.rdma.remote_addr, wr.wr.rdma.rkey};
        }
        return (wr.send_flags & IBV_SEND_INLINE) && wr.num_sge >= 0 && gathers(request)
                   ? set_inline(sges)
                   : set_sges(sges);
    }

    // The mlx5 provider's ibv_post_send ignores the SGE's length, unless that is 0.
    int set_atomic_result(std::span<const ibv_sge> sges) {
        constexpr uint32_t kSize = sizeof(uint64_t);
        if (sges.size() != 1 || sges[0].length == kSize || sges[0].length == 0) [[likely]]
            return set_sges(sges);
        if (!std::exchange(atomic_size_explained_, true))
            tolerate(*host_, "post send to QP {}: an atomic writes 8 bytes, and its SGE has {}",
                     qpn_, sges[0].length);
        const ibv_sge result{sges[0].addr, kSize, sges[0].lkey};
        return set_sges({&result, 1});
    }

    // A small payload is copied into its slot, which spares the worker a system call. That waits
    // until now because a program may fill its buffer up to ibv_wr_complete. It is right only if
    // the bytes are final. Requests start in order, so a fence, or a READ or atomic that waits for
    // its turn, holds back all that follow, and those must see what an earlier READ has brought.
    void inline_if_final(abi::SendWqe& request, bool running) {
        const std::span<const ibv_sge> sges(sges_of(request), request.sge_count);
        if (!gathers(request)) expect_daemon_to_fill(sges);
        if (!gathers(request) || (request.flags & abi::kSendFence)) last_blocking_ = posted_;
        const bool held_back =
            last_blocking_ - freed_.load(std::memory_order_acquire) < ring_.capacity();
        if (held_back || !running || (request.flags & abi::kSendInline) ||
            sizeof request + sges.size_bytes() + request.length > ring_.stride())
            return;

        auto* to = reinterpret_cast<uint8_t*>(sges_of(request) + sges.size());
        for (const ibv_sge& sge : sges) {
            if (!host_->gather(sge, to)) return;
            to += sge.length;
        }
        request.flags |= abi::kSendInline;
    }

    Host* host_ = nullptr;
    uint32_t qpn_ = 0;
    abi::Ring ring_;
    std::unique_ptr<uint64_t[]> wr_ids_;
    Allowance slots_;
    Allowance sges_;
    Allowance inline_bytes_;
    bool atomic_size_explained_ = false;
    uint32_t posted_ = 0;
    uint32_t built_ = 0;  // ahead of `posted_` while there is a batch
    // The newest request that can hold back later ones: it is fenced, or is no SEND or WRITE.
    uint32_t last_blocking_ = UINT32_MAX;
    // Up to here the slots are free again.
    alignas(abi::kCacheLine) std::atomic<uint32_t> freed_ = 0;
};

}  // namespace uroce::verbs
