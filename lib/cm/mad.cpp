#include "cm/mad.hpp"

#include <algorithm>

namespace uroce::cm {
namespace {

// Base version 1, the CM class in version 2, and the Send method, which replies use too.
constexpr uint32_t kSignature = 0x01070203;
constexpr size_t kTransactionAt = 8;
constexpr size_t kAttributeAt = 16;
constexpr size_t kModifierAt = 20;
constexpr size_t kBodyAt = 24;

// A field starts `skip` bits below the top of byte `at`. None lies in a MAD's last eight bytes.
struct Reader {
    const uint8_t* body;

    template <class T>
    void number(T& value, size_t at, unsigned bits = 8 * sizeof(T), unsigned skip = 0) const {
        value = static_cast<T>(wire::load64(body + at) << skip >> (64 - bits));
    }
    template <size_t Size>
    void octets(Octets<Size>& value, size_t at) const {
        std::copy_n(body + at, Size, value.begin());
    }
};

struct Writer {
    uint8_t* body;

    template <class T>
    void number(T value, size_t at, unsigned bits = 8 * sizeof(T), unsigned skip = 0) const {
        const uint64_t placed = static_cast<uint64_t>(value) << (64 - bits) >> skip;
        wire::store64(body + at, wire::load64(body + at) | placed);
    }
    template <size_t Size>
    void octets(const Octets<Size>& value, size_t at) const {
        std::ranges::copy(value, body + at);
    }
};

// Each layout is stated once, for both directions.

void lay_out(auto codec, PathRecord& path, size_t at) {
    codec.number(path.local_lid, at);
    codec.number(path.remote_lid, at + 2);
    codec.octets(path.local_gid.bytes, at + 4);
    codec.octets(path.remote_gid.bytes, at + 20);
    codec.number(path.flow_label, at + 36, 20);
    codec.number(path.packet_rate, at + 39, 6, 2);
    codec.number(path.traffic_class, at + 40);
    codec.number(path.hop_limit, at + 41);
    codec.number(path.service_level, at + 42, 4);
    codec.number(path.subnet_local, at + 42, 1, 4);
    codec.number(path.ack_timeout, at + 43, 5);
}

void lay_out(auto codec, Req& req) {
    codec.number(req.local_id, 0);
    codec.number(req.ece.vendor_id, 5, 24);
    codec.number(req.service_id, 8);
    codec.number(req.guid, 16);
    codec.number(req.qkey, 28);
    codec.number(req.qpn, 32, 24);
    codec.number(req.responder_resources, 35);
    codec.number(req.initiator_depth, 39);
    codec.number(req.remote_cm_timeout, 43, 5);
    codec.number(req.transport, 43, 2, 5);
    codec.number(req.flow_control, 43, 1, 7);
    codec.number(req.starting_psn, 44, 24);
    codec.number(req.local_cm_timeout, 47, 5);
    codec.number(req.retry_count, 47, 3, 5);
    codec.number(req.pkey, 48);
    codec.number(req.mtu_code, 50, 4);
    codec.number(req.rnr_retry_count, 50, 3, 5);
    codec.number(req.max_cm_retries, 51, 4);
    codec.number(req.srq, 51, 1, 4);
    codec.number(req.extended_transport, 51, 3, 5);
    lay_out(codec, req.primary, 52);
    lay_out(codec, req.alternate, 96);
}

void lay_out(auto codec, Mra& mra) {
    codec.number(mra.subject, 8, 2);
    codec.number(mra.service_timeout, 9, 5);
}

void lay_out(auto codec, Rej& rej) {
    codec.number(rej.subject, 8, 2);
    codec.number(rej.info_length, 9, 7);
    codec.number(rej.reason, 10);
    codec.octets(rej.info, 12);
}

void lay_out(auto codec, Rep& rep) {
    codec.number(rep.qkey, 8);
    codec.number(rep.qpn, 12, 24);
    codec.number(rep.xrc_qpn, 16, 24);
    codec.number(rep.starting_psn, 20, 24);
    // The vendor id fills the spare bytes of three words, with its top byte first.
    Octets<4> vendor_id{};
    wire::store32(vendor_id.data(), rep.ece.vendor_id);
    for (size_t i = 0; i < 3; ++i) codec.number(vendor_id[1 + i], 15 + 4 * i);
    rep.ece.vendor_id = wire::load32(vendor_id.data());
    codec.number(rep.responder_resources, 24);
    codec.number(rep.initiator_depth, 25);
    codec.number(rep.target_ack_delay, 26, 5);
    codec.number(rep.failover, 26, 2, 5);
    codec.number(rep.flow_control, 26, 1, 7);
    codec.number(rep.rnr_retry_count, 27, 3);
    codec.number(rep.srq, 27, 1, 3);
    codec.number(rep.guid, 28);
}

void lay_out(auto /*codec*/, Rtu& /*rtu*/) {}
void lay_out(auto codec, Dreq& dreq) { codec.number(dreq.remote_qpn, 8, 24); }
void lay_out(auto /*codec*/, Drep& /*drep*/) {}

void lay_out(auto codec, SidrReq& req) {
    codec.number(req.request_id, 0);
    codec.number(req.pkey, 4);
    codec.number(req.service_id, 8);
}

void lay_out(auto codec, SidrRep& rep) {
    codec.number(rep.request_id, 0);
    codec.number(rep.status, 4);
    codec.number(rep.info_length, 5);
    codec.number(rep.qpn, 8, 24);
    codec.number(rep.service_id, 12);
    codec.number(rep.qkey, 20);
    codec.octets(rep.info, 24);
}

// Most messages begin with both ids, and private data fills the end of all.
void lay_out_body(auto codec, auto& body) {
    if constexpr (requires { body.remote_id; }) {
        codec.number(body.local_id, 0);
        codec.number(body.remote_id, 4);
    }
    lay_out(codec, body);
    codec.octets(body.private_data, kMadSize - kBodyAt - body.private_data.size());
}

template <size_t Index = 0>
std::optional<Body> empty_body(uint16_t attribute) {
    if constexpr (Index == std::variant_size_v<Body>) {
        return std::nullopt;
    } else {
        using Type = std::variant_alternative_t<Index, Body>;
        return attribute == Type::kAttribute ? Body(Type{}) : empty_body<Index + 1>(attribute);
    }
}

constexpr size_t kSourceAt = 4;
constexpr size_t kDestinationAt = 20;
constexpr size_t kIpv4At = 12;  // after zeroes, without a GID's ffff

}  // namespace

Mad encode(const Message& message) {
    Mad mad{};
    wire::store32(mad.data(), kSignature);
    wire::store64(&mad[kTransactionAt], message.transaction);
    std::visit(
        [&](auto body) {
            wire::store16(&mad[kAttributeAt], body.kAttribute);
            if constexpr (requires { body.ece; })
                wire::store32(&mad[kModifierAt], body.ece.options);
            lay_out_body(Writer{&mad[kBodyAt]}, body);
        },
        message.body);
    return mad;
}

std::optional<Message> decode(wire::Bytes mad) {
    if (mad.size() != kMadSize || wire::load32(mad.data()) != kSignature) return std::nullopt;
    std::optional<Body> body = empty_body(wire::load16(&mad[kAttributeAt]));
    if (!body) return std::nullopt;
    std::visit(
        [&](auto& fields) {
            lay_out_body(Reader{&mad[kBodyAt]}, fields);
            if constexpr (requires { fields.ece; })
                fields.ece.options = wire::load32(&mad[kModifierAt]);
        },
        *body);
    return Message{wire::load64(&mad[kTransactionAt]), *body};
}

void IpHeader::write(wire::MutableBytes private_data) const {
    const size_t skipped = source.is_ipv4() ? kIpv4At : 0;
    std::ranges::fill(private_data.first(kSize), 0);
    private_data[1] = (source.is_ipv4() ? 4 : 6) << 4;
    wire::store16(&private_data[2], source_port);
    std::ranges::copy(wire::Bytes(source.bytes).subspan(skipped),
                      &private_data[kSourceAt + skipped]);
    std::ranges::copy(wire::Bytes(destination.bytes).subspan(skipped),
                      &private_data[kDestinationAt + skipped]);
}

std::optional<IpHeader> IpHeader::read(wire::Bytes private_data) {
    const unsigned ip_version = private_data[1] >> 4;
    if (private_data[0] != 0 || (ip_version != 4 && ip_version != 6)) return std::nullopt;
    const auto address = [&](size_t at) {
        return ip_version == 4 ? wire::Gid::from_ipv4(&private_data[at + kIpv4At])
                               : wire::Gid::from_bytes(&private_data[at]);
    };
    return IpHeader{address(kSourceAt), wire::load16(&private_data[2]), address(kDestinationAt)};
}

}  // namespace uroce::cm
