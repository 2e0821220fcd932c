// Any bytes as a frame. What parses must survive being built again, and being marked.
#include <algorithm>

#include "input.hpp"
#include "support/rig.hpp"
#include "wire/ecn.hpp"
#include "wire/icrc.hpp"

using namespace uroce;
using namespace uroce::test;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    Frame marked(data, data + size);
    wire::mark_congestion(marked);
    wire::Packet packet;
    wire::Packet after_marking;
    const wire::Parsed parsed = wire::parse({data, size}, packet);
    require(wire::parse(marked, after_marking) == parsed, "a mark changes no verdict");
    if (parsed != wire::Parsed::roce) return 0;
    require(wire::compute_icrc(packet.datagram, packet.envelope.network) ==
                wire::compute_icrc(after_marking.datagram, packet.envelope.network),
            "a mark leaves the ICRC alone");
    if (packet.payload.size() > wire::Mtu::kLargest) return 0;

    const Frame built = build_frame(packet.envelope, packet.headers, packet.payload);
    const wire::Packet again = parse_valid(built);
    require(std::ranges::equal(again.payload, packet.payload), "the payload is kept");
    require(build_frame(again.envelope, again.headers, again.payload) == built,
            "the headers are kept");
    return 0;
}
