// The codec, against captures of Linux. The expected values are tshark's reading of them.
#include "cm/mad.hpp"

#include "support/catch.hpp"
#include "support/pcap.hpp"
#include "wire/packet.hpp"

namespace uroce::cm {
namespace {

std::vector<Mad> captured(const std::string& name) {
    std::vector<Mad> mads;
    for (const test::Frame& frame : test::read_pcap(test::data_path("rxe/cm-" + name + ".pcap"))) {
        wire::Packet packet;
        if (wire::parse(frame, packet) != wire::Parsed::roce ||
            packet.headers.destination_qp != wire::Qpn::gsi)
            continue;
        REQUIRE(packet.payload.size() == kMadSize);
        std::ranges::copy(packet.payload, mads.emplace_back().begin());
    }
    return mads;
}

template <class Type>
Type body_of(const Mad& mad) {
    return std::get<Type>(decode(mad).value().body);
}

TEST_CASE("every message of Linux's decodes, and encodes to the same bytes") {
    const auto mads = captured(
        GENERATE("rping-v4", "rping-v6", "rping-vlan", "reject-v4", "req-retry-v4", "sidr-v4"));
    REQUIRE(mads.size() >= 2);
    for (const Mad& mad : mads) CHECK(encode(decode(mad).value()) == mad);
}

TEST_CASE("a connection's messages have the fields that tshark sees") {
    const auto mads = captured("rping-v4");
    const auto req = body_of<Req>(mads.at(0));
    CHECK(req.local_id == CommId{0x68f40b8d});
    CHECK(req.service_id == 0x01061c06);
    CHECK(req.guid == 0xfffe000001);
    CHECK(value(req.qpn) == 0x1c);
    CHECK(req.responder_resources == 1);
    CHECK(req.initiator_depth == 1);
    CHECK(req.starting_psn == 0x6067d6);
    CHECK(req.transport == Transport::rc);
    CHECK(req.remote_cm_timeout == 20);
    CHECK(req.max_cm_retries == 15);
    CHECK(req.primary.local_lid == kPermissiveLid);
    CHECK(req.primary.remote_gid.to_string() == "192.0.2.2");
    CHECK(req.primary.hop_limit == 64);
    CHECK(req.primary.ack_timeout == 17);
    CHECK(req.primary.flow_label == 0xaa13 * 31 % (1 << 20) + 0x1c06);

    const IpHeader header = IpHeader::read(req.private_data).value();
    CHECK(header.source.to_string() == "192.0.2.1");
    CHECK(header.source_port == 0xaa13);
    CHECK(header.destination.to_string() == "192.0.2.2");

    const auto rep = body_of<Rep>(mads.at(1));
    CHECK(rep.local_id == CommId{0x10a178fb});
    CHECK(rep.remote_id == req.local_id);
    CHECK(value(rep.qpn) == 0x21);
    CHECK(rep.starting_psn == 0x9b1c5e);
    CHECK(rep.guid == 0xfffe000002);
    CHECK(body_of<Rtu>(mads.at(2)).remote_id == rep.local_id);
    CHECK(body_of<Dreq>(mads.at(3)).remote_qpn == rep.qpn);
    CHECK(body_of<Drep>(mads.at(4)).remote_id == req.local_id);
}

TEST_CASE("a reject and a look-up have their fields") {
    const auto rej = body_of<Rej>(captured("reject-v4").at(1));
    CHECK(rej.remote_id == CommId{0x6bf40b8d});
    CHECK(rej.reason == Reason::invalid_service_id);

    const auto mads = captured("sidr-v4");
    const auto rep = body_of<SidrRep>(mads.at(1));
    CHECK(body_of<SidrReq>(mads.at(0)).service_id == 0x01111c06);
    CHECK(rep.request_id == body_of<SidrReq>(mads.at(0)).request_id);
    CHECK(rep.status == SidrStatus::success);
    CHECK(rep.qkey == 0x01234567);
}

TEST_CASE("the IP header is written as Linux writes it") {
    const auto req = body_of<Req>(captured(GENERATE("rping-v4", "rping-v6")).at(0));
    Octets<92> written{};
    IpHeader::read(req.private_data).value().write(written);
    CHECK(written == req.private_data);
}

TEST_CASE("what is not a message of the connection manager does not decode") {
    Mad mad = captured("rping-v4").at(0);
    CHECK_FALSE(decode(wire::Bytes(mad).first(kMadSize - 1)));
    CHECK_FALSE(decode({}));
    mad[GENERATE(0, 1, 2, 3, 16, 17)] ^= 0x40;
    CHECK_FALSE(decode(mad));
}

}  // namespace
}  // namespace uroce::cm
