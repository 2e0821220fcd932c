// Completion channels and async events.
#include <semaphore.h>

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

// Waits for one, unless the descriptor is non-blocking. With `none`, errno says why.
enum class Read : uint8_t { event, none, end };

Read read_event(int descriptor, abi::Event& event) {
    const ssize_t size = ::read(descriptor, &event, sizeof event);
    if (size == sizeof event) return Read::event;
    return size == 0 || (size < 0 && errno == ECONNRESET) ? Read::end : Read::none;
}

// Another thread has destroyed what this one waits on, so none of that may be touched. On Linux
// the wait goes on until it is cancelled, or interrupted as a read is.
int wait_for_ever() {
    sem_t never;
    ::sem_init(&never, 0, 0);
    return ::sem_wait(&never);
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
        channel->socket = GuestFd(std::move(descriptors.at(0)));
        channel->context_is_closed = Context::of(verbs).is_closed;
        channel->context = verbs;
        channel->fd = channel->socket.number();
        return channel.release();
    });
}

UROCE_VERB int ibv_destroy_comp_channel(ibv_comp_channel* verbs) {
    return status_of([&] {
        auto& channel = ours<CompletionChannel>(verbs);
        Context& context = Context::of(verbs->context);
        // First, so that a thread that waits on it can tell this from the daemon's end.
        if (const std::scoped_lock lock(channel.lock); channel.refcnt == 0) channel.socket.close();
        context.destroy(channel.handle);
        delete &channel;
    });
}

UROCE_VERB int ibv_get_cq_event(ibv_comp_channel* verbs, ibv_cq** out, void** cq_context) {
    abi::Event event{};
    auto& channel = ours<CompletionChannel>(verbs);
    const FileIdentity socket = channel.socket;
    const Read result = read_event(channel.fd, event);
    if (result == Read::end && (!socket.still_holds() || *channel.context_is_closed))
        return wait_for_ever();
    Cq* cq = result == Read::end ? last_event(channel) : reinterpret_cast<Cq*>(event.cookie);
    if (!cq) return -1;
    *out = cq->verbs();
    *cq_context = cq->cq_context;
    return 0;
}

UROCE_VERB void ibv_ack_cq_events(ibv_cq* cq, unsigned count) {
    acknowledge(cq->mutex, cq->cond, cq->comp_events_completed, count);
}

UROCE_VERB int ibv_get_async_event(ibv_context* verbs, ibv_async_event* out) {
    abi::Event event{.type = IBV_EVENT_DEVICE_FATAL};
    Context& context = Context::of(verbs);
    const FileIdentity socket = context.async_events;
    const Read result = read_event(verbs->async_fd, event);
    if (result == Read::none) return -1;
    if (result == Read::end) {
        if (!socket.still_holds()) return wait_for_ever();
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
