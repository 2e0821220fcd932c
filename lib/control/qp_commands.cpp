// QPs and address handles.
#include <random>

#include "control/commands.hpp"
#include "control/objects.hpp"
#include "control/queue_pair.hpp"
#include "control/queue_sizes.hpp"

namespace uroce::control {
namespace {

using namespace std::chrono_literals;

// Hardware copies an address into the work request, so a program may destroy its handle as soon as
// it has posted. Ours stays in the table for the sends that are still queued.
constexpr Duration kAddressHandleAfterlife = 1s;

struct QpHandle : Object {
    static constexpr Kind kKind = Kind::qp;
    QpHandle(Context& context, uint64_t cookie)
        : Object(kKind), events(context.async_events, cookie) {}

    void check_idle() override {
        if (pair->is_attached())
            fail(EBUSY, "destroy QP {}: it is attached to a multicast group", pair->qp.number);
    }
    void retire(abi::Destroy::Reply& reply) override {
        EndingQps qps;
        abandon(qps);
        if (!qps.empty()) reply.completions = qps.front()->end();
        qps.clear();
        reply.async_events = events.close();
    }
    void abandon(EndingQps& qps) override {
        if (pair.use_count() > 1) {
            pair->remove_listener(events);
            return pair.reset();
        }
        if (xrcd) xrcd->domain->qps.erase(pair->qp.number);
        qps.push_back(std::move(pair));
    }

    EventSource events;
    std::shared_ptr<Pd> pd;
    std::shared_ptr<Xrcd> xrcd;
    std::shared_ptr<Cq> send_cq;
    std::shared_ptr<Cq> receive_cq;
    std::shared_ptr<Srq> srq;
    SharedRing send_queue;
    SharedRing receive_queue;
    std::shared_ptr<QueuePair> pair;
};

struct Ah : Object {
    static constexpr Kind kKind = Kind::ah;
    explicit Ah(Device& device) : Object(kKind), device(device) {}

    void abandon(EndingQps& /*qps*/) override {
        device.tables().address_handles.erase(entry->number);
    }
    void retire(abi::Destroy::Reply& /*reply*/) override {
        device.services.loop.after(kAddressHandleAfterlife, [&owner = device, entry = entry] {
            owner.tables().address_handles.erase(entry->number);
            owner.services.await_workers();
        });
    }

    Device& device;
    std::shared_ptr<Pd> pd;
    std::shared_ptr<transport::AddressHandle> entry;
};

void add_send_queue(Context& context, QpHandle& qp, const abi::CreateQp& request,
                    ibv_qp_cap& granted) {
    const ibv_qp_cap& wanted = request.capacities;
    const fault::Limits limits = context.device.limits();
    check_at_most("max_send_wr", wanted.max_send_wr, "max_qp_wr", limits.max_qp_wr);
    check_at_most("max_send_sge", wanted.max_send_sge, "max_sge", limits.max_sge);
    // Verbs has no other way to ask for this limit, and libfabric asks dozens of times.
    if (wanted.max_inline_data > limits.max_inline_data) {
        if (std::exchange(context.inline_limit_explained, true)) throw Blameless(EINVAL, "");
        throw Blameless(EINVAL, fmt::format("max_inline_data is {}, above the limit of {}",
                                            wanted.max_inline_data, limits.max_inline_data));
    }

    grant_send_queue(granted, wanted, static_cast<ibv_qp_type>(request.type), request.send_ops,
                     limits);
    qp.pd = context.get<Pd>(request.pd);
    qp.send_cq = context.get<Cq>(request.send_cq);
    qp.send_queue = {context.arena, granted.max_send_wr, send_stride(granted)};
}

void add_receive_queue(Context& context, QpHandle& qp, const abi::CreateQp& request,
                       ibv_qp_cap& granted) {
    qp.receive_cq = context.get<Cq>(request.receive_cq);
    qp.srq = context.get_if_set<Srq>(request.srq);
    if (qp.srq && qp.srq->xrcd) fail(EINVAL, "an XRC SRQ serves only XRC receive QPs");
    if (qp.srq) return;

    const ibv_qp_cap& wanted = request.capacities;
    const fault::Limits limits = context.device.limits();
    check_at_most("max_recv_wr", wanted.max_recv_wr, "max_qp_wr", limits.max_qp_wr);
    check_at_most("max_recv_sge", wanted.max_recv_sge, "max_sge", limits.max_sge);
    grant_receive_queue(granted, wanted, limits);
    qp.receive_queue = {context.arena, granted.max_recv_wr, receive_stride(granted.max_recv_sge)};
}

QueuePair& pair_of(Call& call, abi::Handle handle) {
    return *call.context().get<QpHandle>(handle)->pair;
}

}  // namespace

abi::CreateQp::Reply handle(Call& call, const abi::CreateQp& request) {
    Context& context = call.context();
    const bool two_sided =
        request.type == IBV_QPT_RC || request.type == IBV_QPT_UC || request.type == IBV_QPT_UD;
    if (!two_sided && request.type != IBV_QPT_XRC_SEND && request.type != IBV_QPT_XRC_RECV)
        fail(EOPNOTSUPP, "QP type {} is not RC, UC, UD or XRC", request.type);
    context.check_room(Kind::qp);

    const auto qp = std::make_shared<QpHandle>(context, request.cookie);
    ibv_qp_cap granted{};
    if (request.type == IBV_QPT_XRC_RECV) {
        qp->xrcd = context.get<Xrcd>(request.xrcd);
    } else {
        add_send_queue(context, *qp, request, granted);
    }
    if (two_sided) add_receive_queue(context, *qp, request, granted);

    const unsigned worker = qp->xrcd  ? qp->xrcd->domain->worker
                            : qp->srq ? qp->srq->worker
                                      : context.next_worker();
    const transport::QpSetup setup{
        .type = static_cast<ibv_qp_type>(request.type),
        .pd = qp->pd ? qp->pd->id : transport::PdId{},
        .signal_all = request.signal_all != 0,
        .cookie = request.cookie,
        .send_ring = qp->send_queue.view(),
        .receive_ring = qp->receive_queue.view(),
        .srq = qp->srq ? &qp->srq->queue() : nullptr,
        .xrc_domain = qp->xrcd ? qp->xrcd->domain.get() : nullptr,
        .send_cq = qp->send_cq ? &qp->send_cq->queue() : nullptr,
        .receive_cq = qp->receive_cq ? &qp->receive_cq->queue() : nullptr,
        .process = context.account.get()};
    qp->pair = std::make_shared<QueuePair>(context.device, worker, setup,
                                           QueuePair::Listener{&qp->events, context.owner});
    const uint32_t qpn = qp->pair->qp.number;
    if (qp->xrcd) qp->xrcd->domain->qps[qpn] = qp->pair;
    return {context.add(qp), qpn, worker, granted, qp->send_queue.layout, qp->receive_queue.layout};
}

abi::Created handle(Call& call, const abi::OpenQp& request) {
    Context& context = call.context();
    context.check_room(Kind::qp);
    const auto qp = std::make_shared<QpHandle>(context, request.cookie);
    qp->xrcd = context.get<Xrcd>(request.xrcd);
    const auto found = qp->xrcd->domain->qps.find(request.qpn);
    if (found == qp->xrcd->domain->qps.end())
        fail(EINVAL, "the XRC domain has no receive QP {}", request.qpn);
    qp->pair = found->second.lock();
    const abi::Handle handle = context.add(qp);
    qp->pair->add_listener({&qp->events, context.owner});
    return {handle};
}

abi::ModifyQp::Reply handle(Call& call, const abi::ModifyQp& request) {
    return pair_of(call, request.qp).modify(request.attributes, request.mask);
}

ibv_qp_attr handle(Call& call, const abi::QueryQp& request) {
    return pair_of(call, request.qp).query();
}

abi::Empty handle(Call& call, const abi::ChangeMembership& request) {
    QueuePair& pair = pair_of(call, request.qp);
    const auto group = wire::Gid::from_bytes(request.group.raw);
    request.attach ? pair.attach(group) : pair.detach(group);
    return {};
}

abi::Keyed handle(Call& call, const abi::CreateAh& request) {
    static std::minstd_rand random(std::random_device{}());
    Context& context = call.context();
    context.check_room(Kind::ah);
    const auto ah = std::make_shared<Ah>(context.device);
    ah->pd = context.get<Pd>(request.pd);
    addressing::Path path = context.device.resolve(request.attributes, 0xc000 | random());
    if (path.next_hop->target == 0) throw Unresolved{path};

    auto& table = context.device.tables().address_handles;
    ah->entry = std::make_shared<transport::AddressHandle>(transport::AddressHandle{
        table.next_number(), ah->pd->id, std::move(path), context.account.get()});
    const abi::Handle handle = context.add(ah);
    table.insert(*ah->entry);
    return {handle, ah->entry->number};
}

}  // namespace uroce::control
