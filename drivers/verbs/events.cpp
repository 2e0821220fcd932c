// Completion channels and async events.
#include "shim/signals.hpp"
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

// Calls `visit` with the CQ, QP or SRQ that an async event is about, if there is one.
template <class Visit>
void with_subject(const ibv_async_event& event, Visit visit) {
    switch (subject_of(event.event_type)) {
    case Subject::cq: return visit(ours<Cq>(event.element.cq));
    case Subject::qp: return visit(ours<Qp>(event.element.qp));
    case Subject::srq: return visit(ours<Srq>(event.element.srq));
    case Subject::device: return;
    }
}

ibv_async_event to_async_event(const abi::Event& event) {
    ibv_async_event out{.event_type = static_cast<ibv_event_type>(event.type)};
    switch (subject_of(out.event_type)) {
    case Subject::cq: out.element.cq = reinterpret_cast<Cq*>(event.cookie)->verbs(); break;
    case Subject::qp: out.element.qp = &reinterpret_cast<Qp*>(event.cookie)->qp_base; break;
    case Subject::srq: out.element.srq = reinterpret_cast<Srq*>(event.cookie); break;
    case Subject::device: out.element.port_num = 1;
    }
    return out;
}

// Reads the next event, and waits for it unless the descriptor is non-blocking. Then, under the
// gate's lock, it calls hand_out(event) and returns its result. Otherwise it returns -1.
//
// The event is null once the daemon has gone. Nobody withdraws the events of a destroyed object
// then, so none that is still in the socket can be trusted.
template <class HandOut>
// NOLINTNEXTLINE(performance-unnecessary-value-param): the originals may go during the read
int read_event(Context& context, std::shared_ptr<EventGate> gate, shim::OpenFile socket,
               HandOut hand_out) {
    abi::Event event{};
    const ssize_t size = ::read(socket.fd(), &event, sizeof event);
    const bool has_ended = size == 0 || (size < 0 && errno == ECONNRESET);
    if (size != sizeof event && !has_ended) return -1;
    if (const std::scoped_lock lock(gate->lock); !gate->context_is_closed) {
        if (!has_ended && !context.is_dead()) return hand_out(&event);
        if (socket.is_still_open()) {
            context.mark_dead();
            return hand_out(nullptr);
        }
    }
    // Another thread has destroyed the channel or closed the context.
    if (socket.is_still_open() && (::fcntl(socket.fd(), F_GETFL) & O_NONBLOCK)) {
        errno = EAGAIN;
    } else {
        shim::wait_for_interruption();
    }
    return -1;
}

int fail_without_daemon() {
    errno = EIO;
    return -1;
}

}  // namespace

UROCE_VERB ibv_comp_channel* ibv_create_comp_channel(ibv_context* verbs) {
    return pointer_from([&]() -> ibv_comp_channel* {
        auto channel = std::make_unique<CompletionChannel>();
        std::vector<Fd> descriptors;
        channel->handle = Context::of(verbs).call(abi::CreateChannel{}, {}, &descriptors).handle;
        channel->socket = shim::OwnedFile(std::move(descriptors.at(0)));
        channel->owner = &Context::of(verbs);
        channel->gate = Context::of(verbs).gate;
        channel->context = verbs;
        channel->fd = channel->socket.fd();
        return channel.release();
    });
}

UROCE_VERB int ibv_destroy_comp_channel(ibv_comp_channel* verbs) {
    return status_of([&] {
        auto& channel = ours<CompletionChannel>(verbs);
        Context& context = Context::of(verbs->context);
        // A thread that waits on it wakes as the daemon closes its end, and must find ours gone.
        const std::scoped_lock lock(context.gate->lock);
        context.destroy(channel.handle);
        if (channel.refcnt != 0) fail(EBUSY, "the daemon has gone, and could not refuse");
        delete &channel;
    });
}

UROCE_VERB int ibv_get_cq_event(ibv_comp_channel* verbs, ibv_cq** out, void** cq_context) {
    auto& channel = ours<CompletionChannel>(verbs);
    const auto hand_out = [&](const abi::Event* event) {
        if (!event && channel.owed_last_event.empty()) return fail_without_daemon();
        Cq* cq = event ? reinterpret_cast<Cq*>(event->cookie)
                       : channel.owed_last_event.extract(channel.owed_last_event.begin()).value();
        ++cq->events_handed_out;
        *out = cq->verbs();
        *cq_context = cq->cq_context;
        return 0;
    };
    return read_event(*channel.owner, channel.gate, channel.socket, hand_out);
}

UROCE_VERB void ibv_ack_cq_events(ibv_cq* cq, unsigned count) {
    ours<Cq>(cq).acknowledgements().add(count);
}

UROCE_VERB int ibv_get_async_event(ibv_context* verbs, ibv_async_event* out) {
    Context& context = Context::of(verbs);
    const auto hand_out = [&](const abi::Event* event) {
        if (!event) {
            *out = to_async_event({.type = IBV_EVENT_DEVICE_FATAL});
            return std::exchange(context.fatal_reported, true) ? fail_without_daemon() : 0;
        }
        *out = to_async_event(*event);
        with_subject(*out, [](auto& subject) { ++subject.async_events_handed_out; });
        return 0;
    };
    return read_event(context, context.gate, context.async_events, hand_out);
}

UROCE_VERB void ibv_ack_async_event(ibv_async_event* event) {
    with_subject(*event, [](auto& subject) { subject.async_acknowledgements().add(1); });
}

}  // namespace uroce::verbs
