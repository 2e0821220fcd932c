#include "worker/drops.hpp"

#include <fmt/core.h>

#include <bit>

#include "addressing/ip.hpp"
#include "wire/icrc.hpp"

namespace uroce::worker {
namespace {

using enum transport::Counter;

std::string cause(transport::Counter reason, const wire::Packet& packet) {
    const wire::Envelope& envelope = packet.envelope;
    const wire::VlanId vlan = envelope.ethernet.vlan;
    switch (reason) {
    case rx_drop_other_mac:
        return fmt::format("{} is not that GID's MAC", envelope.ethernet.destination.to_string());
    case rx_drop_other_vlan:
        return vlan.tagged() ? fmt::format("the device lacks that GID on VLAN {}", vlan.value())
                             : "it is untagged, and the device has that GID only on a VLAN";
    case rx_drop_unknown_gid:
        return fmt::format("the device has no such RoCE {} GID or group",
                           envelope.network == wire::NetworkType::grh ? "v1" : "v2");
    case rx_drop_icrc:
        return fmt::format("its ICRC is {:#010x}, expected {:#010x} (both in wire order)",
                           std::byteswap(wire::received_icrc(packet)),
                           std::byteswap(compute_icrc(packet.datagram, envelope.network)));
    case rx_drop_unknown_qp: return "there is no such QP";
    case rx_drop_link_down:
    case tx_drop_link_down: return "the link is down";
    case tx_drop_no_neighbor: return "its next hop's MAC is unknown, or its source GID is gone";
    default: return "a queue is full";
    }
}

}  // namespace

std::string describe_drop(transport::Counter reason, wire::Bytes frame) {
    wire::Packet packet;
    const wire::Parsed parsed = wire::parse(frame, packet);
    if (parsed != wire::Parsed::roce)
        return fmt::format("dropped a frame of {} bytes from {}: {}", frame.size(),
                           packet.envelope.ethernet.source.to_string(),
                           parsed == wire::Parsed::malformed
                               ? "its lengths, IP checksum or BTH version are wrong"
                               : "it is not RoCE");
    const wire::Envelope& envelope = packet.envelope;
    return fmt::format("dropped a frame from {} to QP {} at {}: {}", envelope.source.to_string(),
                       value(packet.headers.destination_qp),
                       addressing::describe(envelope.destination, envelope.ethernet.vlan),
                       cause(reason, packet));
}

}  // namespace uroce::worker
