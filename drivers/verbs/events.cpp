// Completion channels and async events.
#include "verbs/channel.hpp"
#include "verbs/cq.hpp"

namespace uroce::verbs {
namespace {

enum class Subject : uint8_t { cq, qp, srq, device };

Subject subject_of(ibv_event_type type) {
    switch (type) {
    case IBV_EVENT_CQ_ERR: return Subject::cq;
    case IBV_EVENT_SRQ_ERR:
    case IBV_EVENT_SRQ_LIMIT_REACHED: return Subject::srq;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_COMM_EST:
    case IBV_EVENT_SQ_DRAINED:
    case IBV_EVENT_PATH_MIG:
    case IBV_EVENT_PATH_MIG_ERR:
    case IBV_EVENT_QP_LAST_WQE_REACHED: return Subject::qp;
    default: return Subject::device;
    }
}

Cq* last_event(CompletionChannel& channel) {
    Context::of(channel.context).mark_dead();
    const std::scoped_lock lock(channel.lock);
    std::set<Cq*>& owed = channel.owed_last_event;
    if (!owed.empty()) return owed.extract(owed.begin()).value();
    errno = EIO;
    return nullptr;
}

}  // namespace

UROCE_VERB ibv_comp_channel* ibv_create_comp_channel(ibv_context* verbs) {
    return pointer_from([&]() -> ibv_comp_channel* {
        auto channel = std::make_unique<CompletionChannel>();
        std::vector<Fd> descriptors;
        channel->handle = Context::of(verbs).call(abi::CreateChannel{}, {}, &descriptors).handle;
        channel->descriptor = std::move(descriptors.at(0));
        channel->context = verbs;
        channel->fd = channel->descriptor.get();
        return channel.release();
    });
}

UROCE_VERB int ibv_destroy_comp_channel(ibv_comp_channel* verbs) {
    return status_of([&] {
        auto& channel = ours<CompletionChannel>(verbs);
        Context::of(verbs->context).destroy(channel.handle);
        delete &channel;
    });
}

UROCE_VERB int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** verbs, void** cq_context) {
    abi::Event event{};
    const Read result = read_event(channel->fd, event);
    Cq* cq = result == Read::daemon_gone ? last_event(ours<CompletionChannel>(channel))
                                         : reinterpret_cast<Cq*>(event.cookie);
    if (!cq) return -1;
    *verbs = cq->verbs();
    *cq_context = cq->cq_context;
    return 0;
}

UROCE_VERB void ibv_ack_cq_events(ibv_cq* cq, unsigned count) {
    acknowledge(cq->mutex, cq->cond, cq->comp_events_completed, count);
}

UROCE_VERB int ibv_get_async_event(ibv_context* verbs, ibv_async_event* out) {
    abi::Event event{.type = IBV_EVENT_DEVICE_FATAL};
    const Read result = read_event(verbs->async_fd, event);
    if (result == Read::none) return -1;
    if (result == Read::daemon_gone) {
        Context& context = Context::of(verbs);
        context.mark_dead();
        errno = EIO;
        if (context.fatal_reported.exchange(true)) return -1;
    }

    *out = {.event_type = static_cast<ibv_event_type>(event.type)};
    switch (subject_of(out->event_type)) {
    case Subject::cq: out->element.cq = reinterpret_cast<Cq*>(event.cookie)->verbs(); break;
    case Subject::qp: out->element.qp = &reinterpret_cast<Qp*>(event.cookie)->qp_base; break;
    case Subject::srq: out->element.srq = reinterpret_cast<Srq*>(event.cookie); break;
    case Subject::device: out->element.port_num = 1;
    }
    return 0;
}

UROCE_VERB void ibv_ack_async_event(ibv_async_event* event) {
    const auto& [cq, qp, srq] = std::tie(event->element.cq, event->element.qp, event->element.srq);
    switch (subject_of(event->event_type)) {
    case Subject::cq: return acknowledge(cq->mutex, cq->cond, cq->async_events_completed, 1);
    case Subject::qp: return acknowledge(qp->mutex, qp->cond, qp->events_completed, 1);
    case Subject::srq: return acknowledge(srq->mutex, srq->cond, srq->events_completed, 1);
    case Subject::device: return;
    }
}

}  // namespace uroce::verbs
