#include "verbs/cq.hpp"

#include "base/fence.hpp"
#include "verbs/channel.hpp"
#include "wire/address.hpp"

namespace uroce::verbs {
namespace {

constexpr uint64_t kReadableFields =
    uint64_t{IBV_WC_STANDARD_FLAGS} | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP |
    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK | IBV_WC_EX_WITH_CVLAN;

ibv_cq_ex* create_cq(ibv_context* verbs, ibv_cq_init_attr_ex* attributes) {
    return pointer_from([&]() -> ibv_cq_ex* {
        Context& context = Context::of(verbs);
        const uint32_t mask = attributes->comp_mask;
        const uint32_t flags = mask & IBV_CQ_INIT_ATTR_MASK_FLAGS ? attributes->flags : 0;
        if (mask & ~(IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD))
            context.reject(EINVAL, "ibv_create_cq_ex: comp_mask {:#x} has unknown bits", mask);
        if ((attributes->wc_flags & ~kReadableFields) ||
            (flags & ~IBV_CREATE_CQ_ATTR_SINGLE_THREADED))
            context.reject(EOPNOTSUPP,
                           "ibv_create_cq_ex: wc_flags {:#x} or flags {:#x} are unsupported",
                           attributes->wc_flags, flags);
        if (attributes->comp_vector >= static_cast<uint32_t>(verbs->num_comp_vectors))
            context.reject(EINVAL, "ibv_create_cq: comp_vector is {}, outside 0 to {}",
                           static_cast<int>(attributes->comp_vector), verbs->num_comp_vectors - 1);
        ibv_comp_channel* channel = attributes->channel;
        if (channel && channel->context != verbs)
            context.reject(EINVAL, "ibv_create_cq: the channel is from another context");

        auto cq = std::make_unique<Cq>();
        const auto reply = context.call(
            abi::CreateCq{attributes->cqe, channel ? ours<CompletionChannel>(channel).handle : 0,
                          reinterpret_cast<uint64_t>(cq.get())});
        const DestroyOnFailure undo(context, reply.handle);
        cq->context = verbs;
        cq->owner = &context;
        cq->channel = channel;
        cq->cq_context = attributes->cq_context;
        cq->handle = reply.handle;
        cq->adopt(attributes->cqe, reply);
        if (flags & IBV_CREATE_CQ_ATTR_SINGLE_THREADED) cq->batch_lock.disable();
        add_extended_ops(*cq);

        if (channel) ours<CompletionChannel>(channel).attach(*cq);
        return cq.release();
    });
}

}  // namespace

void Cq::adopt(uint32_t asked, const abi::CreateCq::Reply& reply) {
    rings_.resize(std::ranges::count_if(reply.layout.rings, &abi::RingLayout::capacity));
    for (size_t worker = 0; worker < rings_.size(); ++worker)
        rings_[worker].adopt(owner->map(reply.layout.rings[worker]), reply.entries);
    header_ = reinterpret_cast<abi::CqHeader*>(owner->map(reply.layout.header));
    asked_ = asked;
    cqe = static_cast<int>(reported(asked, reply.entries));
}

void Cq::resize(uint32_t entries) {
    const std::scoped_lock guard(lock_);
    for (CompletionRing<Qp>& ring : rings_) ring.sweep();
    resize_queue(
        entries, asked_, [&](uint32_t size) { return owner->call(abi::ResizeCq{handle, size}); },
        [&](uint32_t size, const auto& reply) { adopt(size, reply); });
}

void Cq::arm(bool solicited_only) {
    const std::scoped_lock guard(lock_);
    if (abi::Armed unarmed = abi::Armed::no; solicited_only) {
        header_->armed.compare_exchange_strong(unarmed, abi::Armed::solicited);
    } else {
        header_->armed = abi::Armed::any;
    }
    // The worker publishes an entry and then looks at `armed`. The program is about to poll, so
    // with this fence at least one of the two sees what the other did.
    full_fence();
    // A ConnectX also sends the event for what is waiting already. The worker looks when rung.
    for (unsigned worker = 0; channel && worker < rings_.size(); ++worker)
        if (const abi::Cqe* entry = rings_[worker].peek();
            entry && rings_[worker].has_entry_since_last_event())
            owner->ring(worker, entry->qpn);
}

int Cq::poll(int count, ibv_wc* completions, urocedv_wc_info* arrivals) {
    const auto convert = [&](const abi::Cqe& entry, uint64_t id) {
        *completions++ = {.wr_id = id,
                          .status = static_cast<ibv_wc_status>(entry.status),
                          .opcode = static_cast<ibv_wc_opcode>(entry.opcode),
                          .byte_len = entry.byte_len,
                          .imm_data = entry.immediate,
                          .qp_num = entry.qpn,
                          .src_qp = entry.source_qpn,
                          .wc_flags = entry.wc_flags,
                          .sl = service_level(entry),
                          .dlid_path_bits = entry.gid_index};
        if (arrivals) read_arrival(entry, *arrivals++);
    };
    const int polled = take(count, convert);
    return polled == 0 && idle() ? take(count, convert) : polled;
}

void Cq::attach(Qp& qp) {
    const std::scoped_lock guard(lock_);
    qps_.insert(&qp);
}

void Cq::reset(Qp& qp, const abi::ModifyQp::Reply& progress) {
    const std::scoped_lock guard(lock_);
    discard(qp, progress.completions);
    if (qp.qp_base.send_cq == verbs()) qp.sends.free_before(progress.sends_retired);
    if (qp.qp_base.recv_cq == verbs()) qp.receives.free_before(progress.receives_taken);
}

void Cq::detach(Qp& qp, const abi::CompletionCounts& made) {
    const std::scoped_lock guard(lock_);
    discard(qp, made);
    qps_.erase(&qp);
}

void Cq::discard(Qp& qp, const abi::CompletionCounts& made) {
    if (owner->is_dead()) return rings_[qp.worker].discard_all(qp);
    uint32_t unpolled = 0;
    if (qp.qp_base.send_cq == verbs())
        unpolled += made.sends - std::exchange(qp.polled.sends, made.sends);
    if (qp.qp_base.recv_cq == verbs())
        unpolled += made.receives - std::exchange(qp.polled.receives, made.receives);
    rings_[qp.worker].discard(qp, unpolled);
}

// With the daemon gone, it falls to us to flush what is outstanding. Nothing more can be posted,
// so a QP that has been emptied needs no second look.
std::optional<abi::Cqe> Cq::next_flushed() {
    for (; !qps_.empty(); qps_.erase(qps_.begin())) {
        Qp& qp = **qps_.begin();
        abi::Cqe entry{.qpn = qp.qp_base.qp_num, .status = IBV_WC_WR_FLUSH_ERR};
        if (qp.qp_base.send_cq == verbs() && qp.sends.has_outstanding()) {
            entry.wr_id = qp.sends.wr_id(qp.sends.freed());
            qp.sends.free_before(qp.sends.freed() + 1);
            return entry;
        }
        if (qp.qp_base.recv_cq == verbs() && qp.receives.has_outstanding()) {
            entry.wr_id = qp.receives.oldest_wr_id();
            entry.opcode = IBV_WC_RECV;
            qp.receives.free_before(qp.receives.freed() + 1);
            return entry;
        }
    }
    return std::nullopt;
}

// For a datagram, a ConnectX reports the header's type here, and UCX relies on that.
uint8_t service_level(const abi::Cqe& entry) {
    constexpr uint8_t kHasUdpHeader = 8;
    if (!(entry.wc_flags & IBV_WC_GRH)) return entry.priority;
    return wire::NetworkType{entry.network_type} == wire::NetworkType::grh
               ? entry.network_type
               : entry.network_type | kHasUdpHeader;
}

void read_arrival(const abi::Cqe& entry, urocedv_wc_info& info) {
    info = {{}, entry.vlan, entry.priority, entry.network_type, entry.gid_index};
    std::memcpy(info.smac, entry.source_mac, sizeof info.smac);
}

void add_cq_ops(Context& context) {
    context.create_cq_ex = create_cq;
    context.context.ops.poll_cq = [](ibv_cq* cq, int count, ibv_wc* completions) {
        return ours<Cq>(cq).poll(count, completions, nullptr);
    };
    context.context.ops.req_notify_cq = [](ibv_cq* cq, int solicited_only) {
        ours<Cq>(cq).arm(solicited_only != 0);
        return 0;
    };
}

UROCE_VERB ibv_cq* ibv_create_cq(ibv_context* context, int entries, void* cq_context,
                                 ibv_comp_channel* channel, int vector) {
    ibv_cq_init_attr_ex attributes{static_cast<uint32_t>(entries), cq_context, channel,
                                   static_cast<uint32_t>(vector)};
    return ibv_cq_ex_to_cq(create_cq(context, &attributes));
}

UROCE_VERB int ibv_resize_cq(ibv_cq* verbs, int entries) {
    return status_of([&] { ours<Cq>(verbs).resize(entries); });
}

UROCE_VERB int ibv_destroy_cq(ibv_cq* verbs) {
    return status_of([&] {
        Cq& cq = ours<Cq>(verbs);
        const abi::Destroy::Reply read = cq.owner->destroy(cq.handle);
        if (cq.channel) ours<CompletionChannel>(cq.channel).detach(cq);
        cq.owner->await(cq.acknowledgements(), read.completion_events, cq.events_handed_out);
        cq.owner->await(cq.async_acknowledgements(), read.async_events, cq.async_events_handed_out);
        delete &cq;
    });
}

}  // namespace uroce::verbs
