// The ibv_wr_* functions. The first error ends a batch, and ibv_wr_complete reports it.
#include "verbs/post.hpp"

namespace uroce::verbs {
namespace {

// Runs `step` on the current request.
template <class Step>
void amend(ibv_qp_ex* verbs, Step step) {
    Qp& qp = ours<Qp>(verbs);
    if (qp.batch_error) return;
    qp.batch_error =
        qp.sends.is_building()
            ? step(qp)
            : qp.owner->fail_verb(EINVAL, "an ibv_wr_set_* call came before its request");
}

void begin(ibv_qp_ex* verbs, ibv_wr_opcode opcode, uint32_t immediate = 0,
           const abi::SendWqe::Rdma& rdma = {}) {
    Qp& qp = ours<Qp>(verbs);
    if (!qp.batch_error) qp.batch_error = qp.sends.begin(opcode, qp.wr_id, qp.wr_flags);
    if (qp.batch_error) return;
    qp.sends.wqe().immediate = immediate;
    qp.sends.wqe().rdma = rdma;
}

void start(ibv_qp_ex* verbs) {
    Qp& qp = ours<Qp>(verbs);
    qp.batch_error = start_sends(qp);
}

void abort(ibv_qp_ex* verbs) {
    Qp& qp = ours<Qp>(verbs);
    qp.sends.abandon_batch();
    qp.send_lock.unlock();
}

int complete(ibv_qp_ex* verbs) {
    Qp& qp = ours<Qp>(verbs);
    const int error = qp.owner->is_dead() ? EIO : qp.batch_error;
    if (error) qp.sends.abandon_batch();
    finish_sends(qp);
    return error;
}

void set_sges(ibv_qp_ex* verbs, size_t count, const ibv_sge* sges) {
    amend(verbs, [&](Qp& qp) { return qp.sends.set_sges({sges, count}); });
}

void set_inline(ibv_qp_ex* verbs, size_t count, const ibv_data_buf* buffers) {
    amend(verbs, [&](Qp& qp) { return qp.sends.set_inline(std::span(buffers, count)); });
}

}  // namespace

void add_extended_ops(Qp& qp) {
    using Ex = ibv_qp_ex*;
    qp.wr_start = start;
    qp.wr_complete = complete;
    qp.wr_abort = abort;

    qp.wr_send = [](Ex ex) { begin(ex, IBV_WR_SEND); };
    qp.wr_send_imm = [](Ex ex, __be32 immediate) { begin(ex, IBV_WR_SEND_WITH_IMM, immediate); };
    qp.wr_send_inv = [](Ex ex, uint32_t key) { begin(ex, IBV_WR_SEND_WITH_INV, key); };
    qp.wr_local_inv = [](Ex ex, uint32_t key) { begin(ex, IBV_WR_LOCAL_INV, key); };
    qp.wr_rdma_read = [](Ex ex, uint32_t key, uint64_t address) {
        begin(ex, IBV_WR_RDMA_READ, 0, {address, key});
    };
    qp.wr_rdma_write = [](Ex ex, uint32_t key, uint64_t address) {
        begin(ex, IBV_WR_RDMA_WRITE, 0, {address, key});
    };
    qp.wr_rdma_write_imm = [](Ex ex, uint32_t key, uint64_t address, __be32 immediate) {
        begin(ex, IBV_WR_RDMA_WRITE_WITH_IMM, immediate, {address, key});
    };
    qp.wr_atomic_cmp_swp = [](Ex ex, uint32_t key, uint64_t address, uint64_t compare,
                              uint64_t swap) {
        begin(ex, IBV_WR_ATOMIC_CMP_AND_SWP, 0, {address, key, swap, compare});
    };
    qp.wr_atomic_fetch_add = [](Ex ex, uint32_t key, uint64_t address, uint64_t add) {
        begin(ex, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, {address, key, add});
    };
    qp.wr_atomic_write = [](Ex ex, uint32_t key, uint64_t address, const void* bytes) {
        begin(ex, IBV_WR_ATOMIC_WRITE, 0, {address, key});
        amend(ex, [&](Qp& own) { return own.sends.set_atomic_write(bytes); });
    };
    qp.wr_flush = [](Ex ex, uint32_t key, uint64_t address, size_t length, uint8_t type,
                     uint8_t level) {
        begin(ex, abi::kWrFlush, 0, {address, key});
        amend(ex, [&](Qp& own) { return own.sends.set_flush(length, {type, level}); });
    };
    qp.wr_bind_mw = [](Ex ex, ibv_mw* window, uint32_t key, const ibv_mw_bind_info* info) {
        begin(ex, IBV_WR_BIND_MW);
        amend(ex, [&](Qp& own) { return own.sends.set_bind(window, key, *info); });
    };

    qp.wr_set_sge_list = set_sges;
    qp.wr_set_sge = [](Ex ex, uint32_t key, uint64_t address, uint32_t length) {
        const ibv_sge sge{address, length, key};
        set_sges(ex, 1, &sge);
    };
    qp.wr_set_inline_data_list = set_inline;
    qp.wr_set_inline_data = [](Ex ex, void* address, size_t length) {
        const ibv_data_buf buffer{address, length};
        set_inline(ex, 1, &buffer);
    };
    qp.wr_set_ud_addr = [](Ex ex, ibv_ah* ah, uint32_t qpn, uint32_t qkey) {
        amend(ex, [&](Qp& own) { return set_destination(own, ah, qpn, qkey); });
    };
    qp.wr_set_xrc_srqn = [](Ex ex, uint32_t number) {
        amend(ex, [&](Qp& own) {
            own.sends.wqe().srq_number = number;
            return 0;
        });
    };
}

}  // namespace uroce::verbs
