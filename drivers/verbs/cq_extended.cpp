// ibv_start_poll and the ibv_wc_read_* functions.
#include "verbs/cq.hpp"

namespace uroce::verbs {
namespace {

using namespace std::chrono_literals;

int next_poll(ibv_cq_ex* verbs) {
    Cq& cq = ours<Cq>(verbs);
    const auto copy_out = [&](const abi::Cqe& entry, uint64_t wr_id) {
        std::memcpy(&cq.current, &entry, offsetof(abi::Cqe, payload));
        cq.wr_id = wr_id;
        cq.status = static_cast<ibv_wc_status>(entry.status);
    };
    return cq.take(1, copy_out) == 1 ? 0 : ENOENT;
}

void end_poll(ibv_cq_ex* verbs) { ours<Cq>(verbs).batch_lock.unlock(); }

int start_poll(ibv_cq_ex* verbs, ibv_poll_cq_attr* attributes) {
    Cq& cq = ours<Cq>(verbs);
    if (attributes && attributes->comp_mask)
        return cq.owner->fail_verb(EINVAL, "ibv_start_poll: comp_mask is not 0");
    const auto found = [&] {
        cq.batch_lock.lock();
        if (next_poll(verbs) == 0) return true;
        end_poll(verbs);
        return false;
    };
    return found() || (cq.idle() && found()) ? 0 : ENOENT;
}

template <class Result, auto Field>
Result read(ibv_cq_ex* cq) {
    return static_cast<Result>(ours<Cq>(cq).current.*Field);
}

uint32_t read_zero(ibv_cq_ex* /*cq*/) { return 0; }

// The tag's control information, or 0 without one.
uint16_t read_cvlan(ibv_cq_ex* cq) {
    const abi::Cqe& entry = ours<Cq>(cq).current;
    return entry.priority << 13 | (entry.vlan == UROCEDV_NO_VLAN ? 0 : entry.vlan);
}

// From CLOCK_MONOTONIC to the wall clock. The two run at one rate, so this changes only when the
// time is set. No two measurements agree exactly, and so one is kept until it is plainly wrong.
Duration wall_clock_offset() {
    constexpr Duration kSmallestStep = 1ms;
    constexpr int kMeasurements = 4;
    static constinit std::atomic<Duration> kept{};
    // Never too large, and too small by however long the thread was held up.
    const auto measure = [] {
        const Duration wall = std::chrono::system_clock::now().time_since_epoch();
        return wall - Clock::now().time_since_epoch();
    };
    Duration offset = kept.load(std::memory_order_relaxed);
    Duration best = Duration::min();
    for (int i = 0; i < kMeasurements; ++i) {
        best = std::max(best, measure());
        if (std::chrono::abs(best - offset) < kSmallestStep) return offset;
    }
    return kept.compare_exchange_strong(offset, best) ? best : offset;
}

uint64_t read_wall_clock(ibv_cq_ex* cq) {
    return ours<Cq>(cq).current.timestamp + wall_clock_offset().count();
}

}  // namespace

void add_extended_ops(Cq& cq) {
    using abi::Cqe;
    cq.start_poll = start_poll;
    cq.next_poll = next_poll;
    cq.end_poll = end_poll;
    cq.read_opcode = read<ibv_wc_opcode, &Cqe::opcode>;
    cq.read_byte_len = read<uint32_t, &Cqe::byte_len>;
    cq.read_imm_data = read<__be32, &Cqe::immediate>;
    cq.read_qp_num = read<uint32_t, &Cqe::qpn>;
    cq.read_src_qp = read<uint32_t, &Cqe::source_qpn>;
    cq.read_wc_flags = read<unsigned, &Cqe::wc_flags>;
    cq.read_dlid_path_bits = read<uint8_t, &Cqe::gid_index>;
    cq.read_completion_ts = read<uint64_t, &Cqe::timestamp>;
    cq.read_vendor_err = cq.read_slid = read_zero;
    cq.read_sl = [](ibv_cq_ex* verbs) { return service_level(ours<Cq>(verbs).current); };
    cq.read_cvlan = read_cvlan;
    cq.read_completion_wallclock_ns = read_wall_clock;
}

}  // namespace uroce::verbs
