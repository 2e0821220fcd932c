#include "wire/extensions.hpp"
#include "wire/packet.hpp"

namespace uroce::wire {
namespace {

struct Writer {
    uint8_t* at;

    uint8_t* take(size_t size) { return (at += size) - size; }
    void field(uint32_t value) { store32(take(4), value); }
    void field(uint64_t value) { store64(take(8), value); }
    void opaque(uint32_t value) { store_raw(take(4), value); }
    template <class High, class Low>
    void byte_and_24(High high, Low low) {
        field(static_cast<uint32_t>(high) << 24 | (static_cast<uint32_t>(low) & kMask24));
    }
};

EtherType ether_type(NetworkType network) {
    if (network == NetworkType::grh) return EtherType::roce_v1;
    return network == NetworkType::ipv4 ? EtherType::ipv4 : EtherType::ipv6;
}

void write_ipv4(uint8_t* ip, const Envelope& envelope) {
    ip[0] = 0x45;
    ip[1] = envelope.traffic_class;
    store16(ip + 4, envelope.ipv4_id);
    store16(ip + 6, kIpv4DontFragment);
    ip[8] = envelope.hop_limit;
    ip[9] = kProtocolUdp;
    std::memcpy(ip + 12, envelope.source.ipv4(), 4);
    std::memcpy(ip + 16, envelope.destination.ipv4(), 4);
}

void write_ipv6(uint8_t* ip, const Envelope& envelope) {
    store32(ip, 6U << 28 | envelope.traffic_class << 20 | (envelope.flow_label & kFlowLabelMask));
    ip[6] = envelope.network == NetworkType::grh ? kProtocolBth : kProtocolUdp;
    ip[7] = envelope.hop_limit;
    store_raw(ip + 8, envelope.source);
    store_raw(ip + 24, envelope.destination);
}

void write_transport(uint8_t* bth, const Headers& headers, size_t pad) {
    bth[0] = std::to_underlying(headers.opcode);
    bth[1] = headers.solicited << 7 | headers.migrated << 6 | pad << 4;
    store16(bth + 2, headers.pkey);
    Writer writer{bth + 4};
    writer.byte_and_24(headers.congestion, headers.destination_qp);
    writer.byte_and_24(headers.ack_requested << 7, headers.psn.value());
    visit_extensions(writer, describe(headers.opcode), headers);
}

}  // namespace

size_t build_ethernet(MutableBytes frame, const Ethernet& ethernet, EtherType type) {
    store_raw(frame.data(), ethernet.destination);
    store_raw(&frame[6], ethernet.source);
    size_t size = kEthernetSize;
    if (ethernet.vlan.tagged()) {
        store16(&frame[12], static_cast<uint16_t>(EtherType::vlan));
        store16(&frame[14], (ethernet.priority & 7) << 13 | ethernet.vlan.value());
        size += kVlanTagSize;
    }
    store16(&frame[size - 2], static_cast<uint16_t>(type));
    return size;
}

HeaderTemplate::HeaderTemplate(const Envelope& envelope)
    : ethernet_size_(build_ethernet(bytes_, envelope.ethernet, ether_type(envelope.network))),
      network_(envelope.network) {
    uint8_t* ip = &bytes_[ethernet_size_];
    if (network_ == NetworkType::ipv4) {
        write_ipv4(ip, envelope);
        ipv4_sum_ = checksum_add({ip, kIpv4Size});
    } else {
        write_ipv6(ip, envelope);
    }
    if (network_ != NetworkType::grh) {
        uint8_t* udp = ip + network_size(network_) - kUdpSize;
        store16(udp, envelope.udp_source_port);
        store16(udp + 2, kRoceUdpPort);
    }
}

void HeaderTemplate::build(OutgoingFrame& outgoing, MutableBytes buffer, const Headers& headers,
                           size_t payload_size) const {
    const size_t pad = -payload_size & 3;
    const size_t header_size = kBthSize + describe(headers.opcode).extension_size;
    const size_t transport_size = header_size + payload_size + pad + kIcrcSize;
    const size_t datagram_size = network_size(network_) + transport_size;
    uint8_t* ip = &buffer[ethernet_size_];
    uint8_t* bth = ip + network_size(network_);

    store_raw(buffer.data(), bytes_);
    if (network_ == NetworkType::ipv4) {
        store16(ip + 2, datagram_size);
        store16(ip + 10, checksum_fold(ipv4_sum_ + datagram_size));
    } else {
        store16(ip + 4, datagram_size - kIpv6Size);
    }
    if (network_ != NetworkType::grh) store16(bth - 4, kUdpSize + transport_size);
    write_transport(bth, headers, pad);
    // Zeroes the pad, so that it never shows what the buffer held before.
    if (pad > 0) store32(bth + header_size + payload_size, 0);

    outgoing = {.frame = buffer.first(ethernet_size_ + datagram_size),
                .datagram = {ip, datagram_size},
                .payload = {bth + header_size, payload_size},
                .network = network_};
}

}  // namespace uroce::wire
