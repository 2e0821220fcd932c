// The connection manager's messages as values, and their wire form: a management datagram (MAD).
// In every message, "local" means its sender.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <variant>

#include "wire/address.hpp"
#include "wire/bytes.hpp"
#include "wire/numbers.hpp"

namespace uroce::cm {

inline constexpr size_t kMadSize = 256;
inline constexpr uint16_t kPermissiveLid = 0xffff;

using Mad = std::array<uint8_t, kMadSize>;
template <size_t Size>
using Octets = std::array<uint8_t, Size>;

// Names one end of a connection. Zero is none.
enum class CommId : uint32_t {};

enum class Transport : uint8_t { rc, uc, rd, extended };
inline constexpr uint8_t kExtendedXrc = 1;

// The message that an MRA or a REJ answers: the fields "Message MRAed" and "Message REJected".
enum class Subject : uint8_t { req, rep, other };

// Why a REJ rejects.
enum class Reason : uint16_t {
    no_resources = 3,
    timeout = 4,
    invalid_comm_id = 6,
    invalid_service_id = 8,
    invalid_transport = 9,
    stale_connection = 10,
    invalid_gid = 12,
    invalid_mtu = 26,
    consumer = 28,
    vendor_option = 35,
};

enum class SidrStatus : uint8_t { success, unsupported, rejected };

struct PathRecord {
    uint16_t local_lid = 0;
    uint16_t remote_lid = 0;
    wire::Gid local_gid;
    wire::Gid remote_gid;
    uint32_t flow_label = 0;
    uint8_t packet_rate = 0;
    uint8_t traffic_class = 0;
    uint8_t hop_limit = 0;
    uint8_t service_level = 0;
    bool subnet_local = false;
    uint8_t ack_timeout = 0;
};

// Enhanced connection establishment: options that a vendor's devices agree on.
struct Ece {
    uint32_t vendor_id = 0;  // 24 bits
    uint32_t options = 0;    // travel as the MAD's attribute modifier
};

struct Req {
    static constexpr uint16_t kAttribute = 0x10;
    CommId local_id{};
    Ece ece;
    uint64_t service_id = 0;
    uint64_t guid = 0;
    uint32_t qkey = 0;
    wire::Qpn qpn{};
    uint8_t responder_resources = 0;
    uint8_t initiator_depth = 0;
    uint8_t remote_cm_timeout = 0;  // how long the receiver may take to answer
    Transport transport{};
    bool flow_control = false;
    uint32_t starting_psn = 0;  // the first that the sender expects to receive
    uint8_t local_cm_timeout = 0;
    uint8_t retry_count = 0;
    uint16_t pkey = wire::kDefaultPkey;
    uint8_t mtu_code = 0;
    uint8_t rnr_retry_count = 0;
    uint8_t max_cm_retries = 0;
    bool srq = false;
    uint8_t extended_transport = 0;
    PathRecord primary;
    PathRecord alternate;
    Octets<92> private_data{};
};

struct Mra {
    static constexpr uint16_t kAttribute = 0x11;
    CommId local_id{};
    CommId remote_id{};
    Subject subject{};
    uint8_t service_timeout = 0;
    Octets<222> private_data{};
};

struct Rej {
    static constexpr uint16_t kAttribute = 0x12;
    CommId local_id{};
    CommId remote_id{};
    Subject subject{};
    uint8_t info_length = 0;
    Reason reason{};
    Octets<72> info{};
    Octets<148> private_data{};
};

struct Rep {
    static constexpr uint16_t kAttribute = 0x13;
    CommId local_id{};
    CommId remote_id{};
    uint32_t qkey = 0;
    wire::Qpn qpn{};
    wire::Qpn xrc_qpn{};  // an XRC receive QP goes here, in the EECN's place
    uint32_t starting_psn = 0;
    Ece ece;
    uint8_t responder_resources = 0;
    uint8_t initiator_depth = 0;
    uint8_t target_ack_delay = 0;
    uint8_t failover = 0;
    bool flow_control = false;
    uint8_t rnr_retry_count = 0;
    bool srq = false;
    uint64_t guid = 0;
    Octets<196> private_data{};

    wire::Qpn either_qpn() const { return qpn != wire::Qpn{} ? qpn : xrc_qpn; }
};

struct Rtu {
    static constexpr uint16_t kAttribute = 0x14;
    CommId local_id{};
    CommId remote_id{};
    Octets<224> private_data{};
};

struct Dreq {
    static constexpr uint16_t kAttribute = 0x15;
    CommId local_id{};
    CommId remote_id{};
    wire::Qpn remote_qpn{};
    Octets<220> private_data{};
};

struct Drep {
    static constexpr uint16_t kAttribute = 0x16;
    CommId local_id{};
    CommId remote_id{};
    Octets<224> private_data{};
};

struct SidrReq {
    static constexpr uint16_t kAttribute = 0x17;
    CommId request_id{};
    uint16_t pkey = wire::kDefaultPkey;
    uint64_t service_id = 0;
    Octets<216> private_data{};
};

struct SidrRep {
    static constexpr uint16_t kAttribute = 0x18;
    CommId request_id{};
    SidrStatus status{};
    uint8_t info_length = 0;
    wire::Qpn qpn{};
    uint64_t service_id = 0;
    uint32_t qkey = 0;
    Octets<72> info{};
    Octets<136> private_data{};
};

using Body = std::variant<Req, Mra, Rej, Rep, Rtu, Dreq, Drep, SidrReq, SidrRep>;

struct Message {
    uint64_t transaction = 0;
    Body body;
};

Mad encode(const Message& message);
// Nothing if the bytes are not a message of the connection manager.
std::optional<Message> decode(wire::Bytes mad);

// What RDMA-CM puts at the start of a request's private data.
struct IpHeader {
    static constexpr size_t kSize = 36;

    wire::Gid source;
    uint16_t source_port = 0;
    wire::Gid destination;  // of the same family as the source

    void write(wire::MutableBytes private_data) const;
    static std::optional<IpHeader> read(wire::Bytes private_data);
};

}  // namespace uroce::cm
