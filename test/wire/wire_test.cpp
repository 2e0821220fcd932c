#include <isa-l/crc.h>
#include <rapidcheck.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <random>

#include "support/catch.hpp"
#include "support/pcap.hpp"
#include "support/rig.hpp"
#include "wire/ecn.hpp"
#include "wire/icrc.hpp"
#include "wire/icrc_kernels.hpp"

namespace uroce::test {
namespace {

using namespace wire;

// Calls `check` with each frame of a folder's captures, and returns how many there are.
size_t each_frame(const std::filesystem::path& folder,
                  const std::function<void(const Frame&)>& check) {
    size_t total = 0;
    for (const auto& file : std::filesystem::directory_iterator(folder)) {
        if (file.path().extension() != ".pcap") continue;
        size_t number = 0;
        for (const Frame& frame : read_pcap(file)) {
            INFO(file.path().filename() << " frame " << ++number);
            check(frame);
        }
        total += number;
    }
    return total;
}

template <class T>
T any() {
    return *rc::gen::resize(rc::kNominalSize, rc::gen::arbitrary<T>());
}

uint32_t any_below(uint32_t end) { return any<uint32_t>() % end; }

Envelope any_envelope() {
    const auto network = NetworkType(any_below(3));
    const bool ipv4 = network == NetworkType::ipv4;
    const auto any_gid = [&] {
        const Gid gid{any<std::array<uint8_t, 16>>()};
        return ipv4 ? Gid::from_ipv4(gid.ipv4()) : gid;
    };
    const VlanId vlan(any<bool>() ? any_below(4095) : 0);
    return {{Mac::from_integer(any<uint64_t>()), Mac::from_integer(any<uint64_t>()), vlan,
             static_cast<uint8_t>(vlan.tagged() ? any_below(8) : 0)},
            network,
            any_gid(),
            any_gid(),
            any<uint8_t>(),
            any<uint8_t>(),
            ipv4 ? 0 : any_below(1 << 20),
            static_cast<uint16_t>(ipv4 ? any<uint16_t>() : 0),
            static_cast<uint16_t>(network == NetworkType::grh ? 0 : any<uint16_t>())};
}

// Fields that the opcode does not carry stay zero.
Headers any_headers() {
    Headers headers{Opcode(any<uint8_t>()),
                    any<bool>(),
                    any<bool>(),
                    any<bool>(),
                    any<uint8_t>(),
                    any<uint16_t>(),
                    Qpn{any_below(1 << 24)},
                    Psn(any<uint32_t>())};
    while (describe(headers.opcode).kind == Kind::unknown)
        headers.opcode = Opcode(uint8_t(headers.opcode) + 37);
    const auto fill = [&]<class T>(unsigned traits, T& field, uint64_t mask = ~0ULL) {
        if (describe(headers.opcode).traits & traits) field = T(any<uint64_t>() & mask);
    };
    fill(kXrceth, headers.srq_number, kMask24);
    fill(kDeth, headers.qkey);
    fill(kDeth, headers.source_qp, kMask24);
    fill(kFeth, headers.feth);
    fill(kReth | kAtomicEth | kIeth, headers.rkey);
    fill(kReth, headers.length);
    fill(kReth | kAtomicEth, headers.address);
    fill(kAtomicEth, headers.swap_or_add);
    fill(kAtomicEth, headers.compare);
    fill(kAtomicAckEth, headers.original);
    fill(kImmediate, headers.immediate);
    fill(kAeth, headers.msn, kMask24);
    fill(kAeth, headers.syndrome, 0xff);
    return headers;
}

Frame any_frame() {
    return build_frame(any_envelope(), any_headers(), *rc::gen::arbitrary<Frame>());
}

// Seeded, unlike rc::check.
void check_property(void (*property)()) {
    const auto result = rc::detail::checkTestable(property, rc::detail::TestMetadata{},
                                                  rc::detail::TestParams{.maxSuccess = 300});
    std::ostringstream message;
    printResultMessage(result, message);
    INFO(message.str());
    CHECK(result.is<rc::detail::SuccessResult>());
}

}  // namespace

TEST_CASE("Every frame from Soft-RoCE parses, verifies and is built again byte for byte") {
    const size_t frames = each_frame(data_path("rxe"), [](Frame frame) {
        const Packet packet = parse_valid(frame);
        const Frame built = build_frame(packet.envelope, packet.headers, packet.payload);
        CHECK(built.size() == frame_size(packet));
        if (frame.size() == 60) frame.resize(built.size());
        CHECK(built == frame);
    });
    CHECK(frames > 300);
}

TEST_CASE("Frames from hardware parse and verify") {
    const char* folder = std::getenv("UROCE_REFERENCE_FRAMES");
    if (!folder) {
        WARN("this runs only when UROCE_REFERENCE_FRAMES names a folder of captures");
        return;
    }
    CHECK(each_frame(folder, [](const Frame& frame) {
              const Packet packet = parse_valid(frame);
              CHECK(describe(packet.headers.opcode).kind != Kind::unknown);
              const Frame built = build_frame(packet.envelope, packet.headers, packet.payload);
              CHECK(received_icrc(parse_valid(built)) == received_icrc(packet));
          }) > 0);
}

TEST_CASE("What is built parses to the same values") {
    check_property([] {
        const Envelope envelope = any_envelope();
        const Headers headers = any_headers();
        const Frame payload(any_below(Mtu::kLargest + 1), any<uint8_t>());
        const Frame frame = build_frame(envelope, headers, payload);
        const Packet packet = parse_valid(frame);
        RC_ASSERT(bool(packet.envelope == envelope));
        RC_ASSERT(bool(packet.headers == headers));
        RC_ASSERT(std::ranges::equal(packet.payload, payload));
    });
}

TEST_CASE("No part of a frame passes for the whole") {
    check_property([] {
        const Frame frame = any_frame();
        Packet packet;
        RC_ASSERT(bool(parse(Frame(frame.begin(), frame.begin() + any_below(frame.size())),
                             packet) != Parsed::roce));
    });
}

TEST_CASE("The ICRC covers every bit from the BTH on, but for the congestion byte") {
    check_property([] {
        Frame frame = any_frame();
        Packet packet = parse_valid(frame);
        const size_t size = packet.datagram.size() - network_size(packet.envelope.network);
        const size_t offset = any_below(size);
        frame[frame.size() - size + offset] ^= 1 << any_below(8);
        RC_ASSERT(icrc_is_valid(packet) == (offset == 4));
    });
}

TEST_CASE("Soft-RoCE's ICRC differs only for a FLUSH, and is accepted") {
    check_property([] {
        const Headers headers =
            any_below(2) ? any_headers() : Headers{opcode(Service::rc, Operation::flush)};
        Frame frame = build_frame(any_envelope(), headers);
        const Packet packet = parse_valid(frame);
        const uint32_t right = received_icrc(packet);
        const uint32_t theirs = as_in_soft_roce(right, packet.datagram, packet.envelope.network);
        RC_ASSERT((theirs != right) == (headers.opcode == Opcode{0x1c}));
        store_raw(&frame[frame.size() - kIcrcSize], htole32(theirs));
        RC_ASSERT(icrc_is_valid(packet));
    });
}

// The specification's definition, as one call of ISA-L.
uint32_t defined_icrc(Bytes covered, const VariantBits& variant) {
    Frame message(8, 0xff);
    message.insert(message.end(), covered.begin(), covered.end());
    for (size_t i = 0; i < std::min(covered.size(), variant.size()); ++i)
        message[8 + i] |= variant[i];
    return crc32_gzip_refl(0, message.data(), message.size());
}

TEST_CASE("Every ICRC kernel is right at every length, and reads nothing past the end") {
    const size_t page = ::getpagesize();
    const size_t size = (2 * kMaxFrameSize / page + 2) * page;
    auto* pages = static_cast<uint8_t*>(
        ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    const MutableBytes readable(pages, size - page);
    REQUIRE(::mprotect(pages + readable.size(), page, PROT_NONE) == 0);
    std::ranges::generate(readable, std::mt19937(readable.size()));

    std::vector<IcrcKernel> kernels = vector_icrc_kernels();
    kernels.push_back(portable_icrc);
    const NetworkType network = GENERATE(NetworkType::grh, NetworkType::ipv6, NetworkType::ipv4);
    const VariantBits variant = variant_bits(network);
    for (size_t length = network_size(network) + kBthSize; length < kMaxFrameSize; length += 4) {
        for (const Bytes covered : {readable.last(length), readable.subspan(length / 4, length)}) {
            const uint32_t expected = defined_icrc(covered, variant);
            for (const IcrcKernel& kernel : kernels) {
                CAPTURE(length, &kernel - kernels.data());
                REQUIRE(kernel(covered, variant) == expected);
            }
        }
    }
    ::munmap(pages, size);
}

TEST_CASE("Marking changes the ECN bits of capable IP frames, and nothing else") {
    check_property([] {
        Frame frame = any_frame();
        Envelope expected = parse_valid(frame).envelope;
        const bool capable = expected.network != NetworkType::grh && (expected.traffic_class & 3);
        expected.traffic_class |= capable ? 3 : 0;
        RC_ASSERT(mark_congestion(frame) == capable);
        RC_ASSERT(bool(parse_valid(frame).envelope == expected));
    });
}

TEST_CASE("Numbers follow the specification's tables") {
    CHECK(Psn(kMask24).before(Psn(0)));
    CHECK(Psn(0).before(Psn(1 << 23)));
    CHECK(!Psn(0).before(Psn((1 << 23) + 1)));
    CHECK(Mtu::for_ethernet(1500).bytes() == 1024);
    CHECK(Mtu::for_ethernet(4191).bytes() == 2048);
    CHECK(Mtu(1).packets(kMaxMessage) == 1 << 23);
    CHECK(timeout_from_code(14) == 67108864ns);
    for (const auto& [code, delay] :
         {std::pair{0, 655360us}, {1, 10us}, {3, 30us}, {25, 61440us}, {31, 491520us}})
        CHECK(rnr_delay_from_code(code) == delay);
    CHECK(udp_port_from_flow_label(0x5ba59) == 0xfa4f);
    CHECK(flow_label_from_qpns(Qpn{0x123456}, Qpn{0xabcdef}) == 0xac3e3);
    CHECK(Gid::link_local(*Mac::parse("00:50:56:a7:7d:03")).to_string() ==
          "fe80::250:56ff:fea7:7d03");
}

TEST_CASE("A rate limit admits a burst, then one event each interval") {
    RateLimit limit(3, 1s);
    const auto admitted = [&](Duration at) {
        int count = 0;
        while (limit.admit(Time(at))) ++count;
        return count;
    };
    CHECK(admitted(10s) == 3);
    CHECK(admitted(11500ms) == 1);
    CHECK(admitted(1h) == 3);
}

}  // namespace uroce::test
