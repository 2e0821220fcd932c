// Two connected QPs, whose programs and network do anything at all. Memory that no key of theirs
// may write stays as it was, and none that they may not read reaches the wire.
#include <algorithm>

#include "base/error.hpp"
#include "input.hpp"
#include "support/rig.hpp"
#include "wire/ecn.hpp"

using namespace uroce;
using namespace uroce::test;

namespace {

constexpr uint32_t kRegionSize = 2048;
constexpr uint8_t kSecret = 0xa5;

struct Side {
    Side(Node& node, const QpOptions& options, bool with_srq)
        : node(node), srq(node.add_srq()), endpoint(add_qp(options, with_srq)) {
        std::ranges::fill(foreign.bytes, kSecret);
    }
    Endpoint& add_qp(QpOptions options, bool with_srq) {
        if (options.type == IBV_QPT_XRC_RECV) {
            srq.queue.xrc_domain = options.xrc_domain = this;
            srq.queue.xrc_cq = &xrc_cq.queue;
        } else if (with_srq) {
            options.srq = &srq;
        }
        return node.add_qp(options);
    }

    Node& node;
    Cq xrc_cq{8};
    Srq& srq;
    Endpoint& endpoint;
    Region& open = node.add_region(kRegionSize);
    Region& read_only = node.add_region(kRegionSize, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_MW_BIND);
    Region& foreign = node.add_region(kRegionSize, kAllAccess, kOtherPd);
    uint32_t window = node.add_window(transport::KeyKind::window_2);
    uint32_t address_handle = 0;
};

uint32_t pick_length(Input& input) { return input.mostly(input.pick({8U, 0U, 1U, 256U, 700U})); }

ibv_sge pick_range(Input& input, Side& side) {
    const Region* region =
        input.pick({&side.open, &side.open, &side.open, &side.read_only, &side.foreign});
    return {input.mostly(region->address(8 * input.below(256))), pick_length(input),
            input.mostly(input.below(8) == 7 ? side.window : region->key)};
}

Sges pick_sges(Input& input, Side& side) {
    Sges sges(input.pick({1, 0, 3}));
    for (ibv_sge& sge : sges) sge = pick_range(input, side);
    return sges;
}

void post_send(Input& input, Side& us, Side& peer) {
    Work work{.opcode = ibv_wr_opcode(input.below(16)),
              .sges = pick_sges(input, us),
              .remote = pick_range(input, peer),
              .flags = input.any<uint8_t>(),
              .immediate = input.pick({us.window, peer.window, input.below(32)}),
              .srq_number = input.mostly(peer.srq.queue.number)};
    if (us.endpoint.qp.type() == IBV_QPT_UD)
        work.datagram = {input.mostly(us.address_handle), peer.endpoint.qp.number,
                         input.mostly(kQkey)};
    if (work.opcode == IBV_WR_BIND_MW) {
        const ibv_sge range = pick_range(input, us);
        work.bind = {range.addr, range.length,    range.lkey,
                     us.window,  input.below(64), input.mostly<uint32_t>(IBV_MW_TYPE_2)};
    }
    us.endpoint.post(work);
}

Frame forge(Input& input, Side& to, const wire::Envelope& envelope) {
    const ibv_qp_attr state = to.endpoint.query();
    const ibv_sge range = pick_range(input, to);
    const wire::Headers headers{
        .opcode = wire::Opcode(input.any<uint8_t>()),
        .migrated = input.flag(),
        .ack_requested = input.flag(),
        .destination_qp = wire::Qpn{to.endpoint.qp.number},
        .psn = wire::Psn(input.mostly(input.pick({state.rq_psn, state.sq_psn}) - input.below(8))),
        .srq_number = input.mostly(to.srq.queue.number),
        .qkey = kQkey,
        .feth = input.below(32),
        .rkey = range.lkey,
        .length = range.length,
        .address = range.addr,
        .syndrome = wire::Syndrome(input.any<uint8_t>())};
    return build_frame(envelope, headers, Frame(pick_length(input) % 300, 1));
}

void scribble(Input& input, const abi::Ring& ring) {
    abi::RingHeader& header = ring.header();
    auto* index = input.pick({&header.produced, &header.consumed, &header.doorbell_wanted});
    uint8_t* place = input.below(4) == 0 ? reinterpret_cast<uint8_t*>(index)
                                         : ring.slot(input.any<uint8_t>()) + input.below(96);
    std::ranges::copy(input.bytes(4), place);
}

void change_state(Input& input, Side& us, Side& peer, const Connection& how) {
    const auto state = ibv_qp_state(input.below(IBV_QPS_ERR + 1));
    try {
        us.endpoint.modify({.attributes = {.qp_state = state,
                                           .path_mig_state = ibv_mig_state(input.below(3)),
                                           .max_rd_atomic = input.any<uint8_t>(),
                                           .max_dest_rd_atomic = input.any<uint8_t>(),
                                           .alt_port_num = 1,
                                           .rate_limit = input.any<uint32_t>()},
                            .mask = input.mostly<uint32_t>(0) | IBV_QP_STATE,
                            .path = us.node.path_to(peer.node, how),
                            .alternate_path = us.node.path_to(peer.node, how)});
        if (state == IBV_QPS_RESET) us.endpoint.connect(peer.endpoint, how);
    } catch (const Error& error) {
        require(error.code() == EINVAL, "a wrong modification is refused as such");
    }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    Input input(data, size);
    const auto type =
        input.pick({IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_XRC_SEND});
    const Connection how{.mtu = IBV_MTU_256,
                         .psn = wire::kMask24 - 3,
                         .retry_count = input.pick<uint8_t>({7, 1}),
                         .rnr_retry = input.pick<uint8_t>({7, 1}),
                         .reads = input.pick<uint8_t>({2, 0})};
    Network network;
    Side a(network.add_node(), {type, 8, 8}, input.flag());
    Side b(network.add_node(), {type == IBV_QPT_XRC_SEND ? IBV_QPT_XRC_RECV : type, 8, 8},
           input.flag());
    a.address_handle = a.node.add_address_handle(b.node);
    b.address_handle = b.node.add_address_handle(a.node);
    b.node.buffers = input.pick<size_t>({128, 1});
    connect(a.endpoint, b.endpoint, how);

    uint32_t fates = 0;  // two bits for each of the next frames
    network.link = [&](Frame& frame, const wire::Packet& packet) -> std::vector<Duration> {
        require(std::ranges::search_n(packet.payload, 64, kSecret).empty(), "no secret is sent");
        const uint32_t fate = std::exchange(fates, fates >> 2) & 3;
        if (fate == 1) return {};
        if (fate == 2) return {5us, 9us};
        if (fate == 3) wire::mark_congestion(frame);
        return {Network::kLatency};
    };

    while (input) {
        const bool first = input.flag();
        Side& us = first ? a : b;
        Side& peer = first ? b : a;
        Endpoint& endpoint = us.endpoint;
        switch (input.below(11)) {
        case 0: post_send(input, us, peer); break;
        case 1: endpoint.post_receive(1, pick_sges(input, us)); break;
        case 2: us.srq.ring.post(2, pick_sges(input, us)); break;
        case 3: network.inject(forge(input, us, peer.node.path_to(us.node, how).envelope)); break;
        case 4: fates = input.any<uint32_t>(); break;
        case 5:
            scribble(input,
                     input.pick<abi::Ring>({endpoint.sends, endpoint.receives, us.srq.ring}));
            us.node.engine.on_doorbell(endpoint.qp);
            break;
        case 6: change_state(input, us, peer, how); break;
        case 7: us.node.memory.unmap(pick_range(input, us)); break;
        case 8:
            for (Cq* cq : {&endpoint.send_cq, &endpoint.receive_cq, &us.xrc_cq}) cq->poll_all();
            break;
        default:
            network.workers_sleep = input.flag();
            for (unsigned steps = 1 + input.below(4); steps > 0; --steps) network.step();
        }
    }
    for (const Side* side : {&a, &b})
        require(side->read_only.bytes == Frame(kRegionSize) &&
                    side->foreign.bytes == Frame(kRegionSize, kSecret),
                "protected memory is not written");
    return 0;
}
