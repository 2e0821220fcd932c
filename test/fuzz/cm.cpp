// A connection manager that talks to itself, through a network that loses, repeats and rewrites
// its messages. Whatever happens, it keeps nothing once every owner has gone.
#include <algorithm>

#include "base/error.hpp"
#include "cm/ib_cm.hpp"
#include "input.hpp"

using namespace uroce;
using namespace uroce::test;

namespace {

cm::Route route_from(unsigned device) {
    const uint8_t ours[] = {192, 0, 2, static_cast<uint8_t>(1 + device)};
    const uint8_t theirs[] = {192, 0, 2, static_cast<uint8_t>(2 - device)};
    return {{.device = device, .gid = wire::Gid::from_ipv4(ours)}, wire::Gid::from_ipv4(theirs)};
}

cm::Req make_request(Input& input, const cm::Route& route) {
    cm::Req request;
    request.guid = route.source.device;
    request.qpn = wire::Qpn{20 + input.below(3)};
    request.mtu_code = 3;
    request.max_cm_retries = input.below(3);
    return request;
}

void act_on(Input& input, cm::IbCm& manager, cm::CommId id, Time now) {
    switch (input.below(9)) {
    case 0: return manager.accept(id, {.qpn = wire::Qpn{30 + input.below(3)}}, now);
    case 1: return manager.send_rtu(id);
    case 2: return manager.establish(id, now);
    case 3: return manager.reject(id, {}, now);
    case 4: return manager.disconnect(id, now);
    case 5: return manager.send_sidr_rep(id, {}, now);
    case 6: return manager.reject_request(id, {});
    case 7: return manager.drop_request(id);
    default: return manager.destroy(id, now);
    }
}

void deliver(Input& input, cm::IbCm& manager, const cm::Outgoing& sent, Time now) {
    std::vector<uint8_t> mad(sent.mad.begin(), sent.mad.end());
    for (unsigned changes = input.pick({0, 0, 1, 4}); changes > 0; --changes)
        mad[input.below(mad.size())] = input.any<uint8_t>();
    mad.resize(input.mostly<uint16_t>(mad.size()) % 300);
    manager.receive(route_from(1 - sent.route.source.device), mad, now);
}

// Misusing a connection is an error like any other.
template <class Action>
void attempt(Action action) {
    try {
        action();
    } catch (const Error& error) {
        require(error.code() == EINVAL || error.code() == EISCONN,
                "a forbidden request fails as such");
    }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    Input input(data, size);
    cm::IbCm manager(1);
    Time now;
    std::vector<cm::CommId> ids{{}};
    std::vector<cm::Outgoing> sent;
    const auto collect = [&] {
        while (const auto message = manager.take_message()) {
            require(cm::decode(message->mad).has_value(), "what is sent decodes");
            sent.push_back(*message);
        }
        while (const auto notice = manager.take_notice())
            if (notice->kind == cm::Notice::Kind::requested) ids.push_back(notice->id);
    };
    const auto recent = [&](const auto& all) {
        return all[all.size() - 1 - input.below(std::min<size_t>(all.size(), 4))];
    };

    while (input) {
        const cm::Route route = route_from(input.flag());
        const unsigned action = input.below(8);
        if (action == 0) ids.push_back(manager.connect(route, make_request(input, route), now));
        if (action == 1) ids.push_back(manager.send_sidr_req(route, {}, now));
        if (action == 2) manager.expire(now += std::chrono::seconds(input.below(100)));
        if (action == 3 || action == 4) attempt([&] { act_on(input, manager, recent(ids), now); });
        if (action > 4 && !sent.empty()) deliver(input, manager, recent(sent), now);
        collect();
    }

    for (const cm::CommId id : ids) attempt([&] { manager.destroy(id, now); });
    for (size_t turns = 0; manager.next_deadline() != kNever; ++turns) {
        require(turns < 100 * ids.size(), "the timers come to an end");
        manager.expire(now = std::max(now, manager.next_deadline()));
    }
    require(manager.connections() + manager.in_time_wait() == 0, "nothing is left");
    return 0;
}
