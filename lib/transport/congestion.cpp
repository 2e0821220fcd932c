#include "transport/congestion.hpp"

#include <algorithm>

#include "wire/ecn.hpp"

namespace uroce::transport {
namespace {

constexpr Duration kCnpInterval = std::chrono::microseconds(50);
// As a ConnectX sends them.
constexpr uint8_t kCnpTrafficClass = wire::with_ecn(48 << 2, wire::Ecn::capable_0);
constexpr uint8_t kCnpPriority = 6;
constexpr uint8_t kBecn = 0x40;
constexpr size_t kCnpPayloadSize = 16;

}  // namespace

addressing::Path with_ecn(addressing::Path path, const DeviceTables& tables) {
    wire::Envelope& envelope = path.envelope;
    if (!tables.congestion_control || envelope.network == wire::NetworkType::grh) return path;
    envelope.traffic_class = wire::with_ecn(envelope.traffic_class, wire::Ecn::capable_0);
    path.header = wire::HeaderTemplate(envelope);
    return path;
}

void notify_of_congestion(QpContext& qp, const wire::Packet& packet) {
    Environment& env = qp.env;
    if (packet.envelope.network == wire::NetworkType::grh) return;
    ++env.counters[Counter::np_ecn_marked_roce_packets];
    // With no buffer free, the next marked packet will serve.
    if (!env.tables.congestion_control || qp.service == wire::Service::ud ||
        !wire::describe(packet.headers.opcode).has(wire::kPayload) || env.now < qp.next_cnp ||
        !env.frames.make_room())
        return;

    wire::Envelope envelope = qp.path.envelope;
    envelope.traffic_class = kCnpTrafficClass;
    envelope.ethernet.priority = kCnpPriority;
    envelope.udp_source_port = 0;
    const wire::Headers headers{.opcode = wire::Opcode::cnp,
                                .congestion = kBecn,
                                .destination_qp = wire::Qpn{qp.attributes.dest_qp_num}};
    const wire::OutgoingFrame& outgoing = env.frames.add(
        wire::HeaderTemplate(envelope), *qp.path.next_hop, headers, kCnpPayloadSize, &qp);
    std::ranges::fill(outgoing.payload, 0);
    qp.next_cnp = env.now + kCnpInterval;
    ++env.counters[Counter::np_cnp_sent];
}

void react_to_cnp(QpContext& qp) {
    const bool enabled = qp.env.tables.congestion_control;
    ++qp.env.counters[enabled ? Counter::rp_cnp_handled : Counter::rp_cnp_ignored];
    if (enabled) qp.pacer.on_cnp(qp.env.now);
}

}  // namespace uroce::transport
