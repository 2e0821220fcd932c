#include "verbs/cq.hpp"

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
        cq->context = verbs;
        cq->owner = &context;
        cq->channel = channel;
        cq->cq_context = attributes->cq_context;
        cq->handle = reply.handle;
        cq->adopt(reply);
        add_extended_ops(*cq);

        if (channel) ours<CompletionChannel>(channel).attach(*cq);
        return cq.release();
    });
}

}  // namespace

void Cq::adopt(const abi::CreateCq::Reply& reply) {
    cqe = static_cast<int>(reply.entries);
    header = reinterpret_cast<abi::CqHeader*>(owner->map(reply.layout.header));
    for (feed_count = 0; feed_count < feeds.size(); ++feed_count) {
        const abi::RingLayout& ring = reply.layout.rings[feed_count];
        if (ring.capacity == 0) break;
        feeds[feed_count].ring = owner->map(ring);
    }
}

int Cq::poll(int count, ibv_wc* completions, urocedv_wc_info* arrivals) {
    const int polled = take(count, completions, arrivals);
    return polled == 0 && idle() ? take(count, completions, arrivals) : polled;
}

inline int Cq::take(int count, ibv_wc* completions, urocedv_wc_info* arrivals) {
    int polled = 0;
    lock.lock();
    for (const abi::Cqe* entry = nullptr; polled < count && (entry = next()); ++polled) {
        completions[polled] = {.wr_id = current_id,
                               .status = static_cast<ibv_wc_status>(entry->status),
                               .opcode = static_cast<ibv_wc_opcode>(entry->opcode),
                               .byte_len = entry->byte_len,
                               .imm_data = entry->immediate,
                               .qp_num = entry->qpn,
                               .src_qp = entry->source_qpn,
                               .wc_flags = entry->wc_flags,
                               .sl = service_level(*entry),
                               .dlid_path_bits = entry->gid_index};
        if (arrivals) read_arrival(*entry, arrivals[polled]);
    }
    release();
    lock.unlock();
    return polled;
}

// The others move up into the gaps, which frees the oldest slots.
void Cq::discard(uint32_t qpn) {
    const std::scoped_lock guard(lock);
    for (Feed& feed : std::span(feeds).first(feed_count)) {
        feed.produced = feed.ring.header().produced;
        uint32_t kept_from = feed.produced;
        for (uint32_t index = feed.produced; index-- != feed.consumed;)
            if (feed.at(index).qpn != qpn) feed.at(--kept_from) = feed.at(index);
        feed.consumed = kept_from;
    }
    unreleased = true;
    release();
}

// With the daemon gone, it falls to us to flush what is outstanding.
const abi::Cqe* Cq::next_flushed() {
    for (Qp* qp : qps) {
        flushed_ = {.qp_cookie = reinterpret_cast<uint64_t>(qp),
                    .qpn = qp->qp_base.qp_num,
                    .status = IBV_WC_WR_FLUSH_ERR};
        const ReceiveRing& receives = qp->receives;
        if (qp->qp_base.send_cq == verbs() && qp->sends &&
            qp->sends_freed != qp->sends.header().produced) {
            flushed_.wr_id = qp->sends_freed;
            flushed_.flags = abi::kCqeSend;
            return &accept(flushed_);
        }
        if (qp->qp_base.recv_cq == verbs() && receives.ring &&
            receives.freed != receives.ring.header().produced) {
            std::memcpy(&flushed_.wr_id, receives.ring.slot(receives.freed), sizeof flushed_.wr_id);
            flushed_.opcode = IBV_WC_RECV;
            return &accept(flushed_);
        }
    }
    return nullptr;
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
        std::atomic<abi::Armed>& armed = ours<Cq>(cq).header->armed;
        if (abi::Armed unarmed = abi::Armed::no; solicited_only) {
            armed.compare_exchange_strong(unarmed, abi::Armed::solicited);
        } else {
            armed = abi::Armed::any;
        }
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
    return status_of([&] {
        Cq& cq = ours<Cq>(verbs);
        const std::scoped_lock lock(cq.lock);
        cq.adopt(cq.owner->call(abi::ResizeCq{cq.handle, static_cast<uint32_t>(entries)}));
    });
}

UROCE_VERB int ibv_destroy_cq(ibv_cq* verbs) {
    return status_of([&] {
        Cq& cq = ours<Cq>(verbs);
        const abi::Destroy::Reply read = cq.owner->destroy(cq.handle);
        if (cq.channel) ours<CompletionChannel>(cq.channel).detach(cq);
        await_acknowledgements(cq.mutex, cq.cond, cq.comp_events_completed, read.completion_events);
        await_acknowledgements(cq.mutex, cq.cond, cq.async_events_completed, read.async_events);
        delete &cq;
    });
}

}  // namespace uroce::verbs
