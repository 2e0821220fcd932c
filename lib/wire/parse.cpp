#include "wire/extensions.hpp"
#include "wire/packet.hpp"

namespace uroce::wire {
namespace {

struct Reader {
    const uint8_t* at;

    const uint8_t* take(size_t size) { return (at += size) - size; }
    void field(uint32_t& value) { value = load32(take(4)); }
    void field(uint64_t& value) { value = load64(take(8)); }
    void opaque(uint32_t& value) { value = load_raw<uint32_t>(take(4)); }
    template <class High, class Low>
    void byte_and_24(High& high, Low& low) {
        const uint32_t word = load32(take(4));
        high = High(word >> 24);
        low = Low(word & kMask24);
    }
};

Parsed parse_ipv4(Bytes bytes, Packet& packet) {
    if (bytes.size() < kIpv4Size + kUdpSize || bytes[0] != 0x45 || bytes[9] != kProtocolUdp ||
        (load16(&bytes[6]) & kIpv4FragmentBits) || load16(&bytes[kIpv4Size + 2]) != kRoceUdpPort)
        return Parsed::other_protocol;
    const size_t size = load16(&bytes[2]);
    if (size > bytes.size() || checksum_fold(checksum_add(bytes.first(kIpv4Size))) != 0)
        return Parsed::malformed;

    Envelope& envelope = packet.envelope;
    envelope.network = NetworkType::ipv4;
    envelope.traffic_class = bytes[1];
    envelope.flow_label = 0;
    envelope.ipv4_id = load16(&bytes[4]);
    envelope.hop_limit = bytes[8];
    envelope.source = Gid::from_ipv4(&bytes[12]);
    envelope.destination = Gid::from_ipv4(&bytes[16]);
    packet.datagram = bytes.first(size);
    return Parsed::roce;
}

// A GRH has the layout of an IPv6 header.
Parsed parse_ipv6(Bytes bytes, NetworkType network, Packet& packet) {
    if (network == NetworkType::grh) {
        if (bytes.size() < kGrhSize || bytes[6] != kProtocolBth) return Parsed::malformed;
    } else if (bytes.size() < kIpv6Size + kUdpSize || bytes[6] != kProtocolUdp ||
               load16(&bytes[kIpv6Size + 2]) != kRoceUdpPort) {
        return Parsed::other_protocol;
    }
    const uint32_t first_word = load32(bytes.data());
    const size_t size = kIpv6Size + load16(&bytes[4]);
    if (first_word >> 28 != 6 || size > bytes.size()) return Parsed::malformed;

    Envelope& envelope = packet.envelope;
    envelope.network = network;
    envelope.traffic_class = first_word >> 20;
    envelope.flow_label = first_word & kFlowLabelMask;
    envelope.ipv4_id = 0;
    envelope.hop_limit = bytes[7];
    envelope.source = Gid::from_bytes(&bytes[8]);
    envelope.destination = Gid::from_bytes(&bytes[24]);
    packet.datagram = bytes.first(size);
    return Parsed::roce;
}

Parsed parse_transport(Packet& packet) {
    const size_t bth_offset = network_size(packet.envelope.network);
    if (packet.datagram.size() < bth_offset + kBthSize + kIcrcSize) return Parsed::malformed;
    const Bytes bth = packet.datagram.subspan(bth_offset);

    packet.envelope.udp_source_port = 0;
    if (packet.envelope.network != NetworkType::grh) {
        const uint8_t* udp = bth.data() - kUdpSize;
        if (load16(udp + 4) != kUdpSize + bth.size()) return Parsed::malformed;
        packet.envelope.udp_source_port = load16(udp);
    }

    Headers& headers = packet.headers;
    headers.opcode = Opcode{bth[0]};
    headers.solicited = bth[1] & 0x80;
    headers.migrated = bth[1] & 0x40;
    headers.pkey = load16(&bth[2]);
    headers.congestion = bth[4];
    headers.destination_qp = Qpn{load32(&bth[4]) & kMask24};
    headers.ack_requested = bth[8] & 0x80;
    headers.psn = Psn(load32(&bth[8]));

    const OpcodeInfo& info = describe(headers.opcode);
    const unsigned version = bth[1] & 0x0f;
    const size_t pad = (bth[1] >> 4) & 3;
    const size_t overhead = kBthSize + info.extension_size + pad + kIcrcSize;
    if (version != 0 || bth.size() < overhead || bth.size() % 4 != 0) return Parsed::malformed;
    visit_extensions(Reader{&bth[kBthSize]}, info, headers);
    packet.payload = bth.subspan(kBthSize + info.extension_size, bth.size() - overhead);
    return Parsed::roce;
}

}  // namespace

size_t parse_ethernet(Bytes frame, Ethernet& ethernet, EtherType& type) {
    if (frame.size() < kEthernetSize) return 0;
    // Field by field: assembling the whole on the stack would stall the copy that follows.
    std::memcpy(&ethernet.destination, frame.data(), sizeof(Mac));
    std::memcpy(&ethernet.source, &frame[6], sizeof(Mac));
    ethernet.vlan = VlanId();
    ethernet.priority = 0;
    type = EtherType{load16(&frame[12])};
    if (type != EtherType::vlan) return kEthernetSize;

    if (frame.size() < kEthernetSize + kVlanTagSize) return 0;
    const uint16_t tag = load16(&frame[14]);
    ethernet.vlan = VlanId(tag & 0xfff);
    ethernet.priority = tag >> 13;
    type = EtherType{load16(&frame[16])};
    return kEthernetSize + kVlanTagSize;
}

Parsed parse(Bytes frame, Packet& packet) {
    EtherType type{};
    const size_t ethernet_size = parse_ethernet(frame, packet.envelope.ethernet, type);
    if (ethernet_size == 0) return Parsed::malformed;

    const Bytes rest = frame.subspan(ethernet_size);
    Parsed result = Parsed::other_protocol;
    if (type == EtherType::ipv4) result = parse_ipv4(rest, packet);
    if (type == EtherType::ipv6) result = parse_ipv6(rest, NetworkType::ipv6, packet);
    if (type == EtherType::roce_v1) result = parse_ipv6(rest, NetworkType::grh, packet);
    return result == Parsed::roce ? parse_transport(packet) : result;
}

}  // namespace uroce::wire
