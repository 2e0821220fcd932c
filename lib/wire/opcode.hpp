// What each BTH opcode is and carries. Parser, builder, requester and responder all read this
// table.
#pragma once

#include <array>
#include <cstdint>
#include <utility>

namespace uroce::wire {

// An opcode's top three bits.
enum class Service : uint8_t { rc = 0x00, uc = 0x20, ud = 0x60, cnp = 0x80, xrc = 0xa0 };

// Its low five bits.
enum class Operation : uint8_t {
    send_first,
    send_middle,
    send_last,
    send_last_immediate,
    send_only,
    send_only_immediate,
    write_first,
    write_middle,
    write_last,
    write_last_immediate,
    write_only,
    write_only_immediate,
    read_request,
    read_response_first,
    read_response_middle,
    read_response_last,
    read_response_only,
    acknowledge,
    atomic_acknowledge,
    compare_swap,
    fetch_add,
    send_last_invalidate = 0x16,
    send_only_invalidate,
    flush = 0x1c,
    atomic_write,
};

enum class Opcode : uint8_t { cnp = 0x81 };

constexpr Opcode opcode(Service service, Operation operation) {
    return Opcode(std::to_underlying(service) | std::to_underlying(operation));
}
constexpr Service service_of(Opcode code) { return Service(std::to_underlying(code) & 0xe0); }
constexpr Operation operation_of(Opcode code) { return Operation(std::to_underlying(code) & 0x1f); }

// The message that a packet is part of: all six WRITE operations are of one kind.
enum class Kind : uint8_t {
    unknown,
    send,
    write,
    read,
    atomic,
    atomic_write,
    flush,
    read_response,
    acknowledge,
    atomic_acknowledge,
    cnp,
};

struct KindInfo {
    const char* name;
    Kind response = Kind::acknowledge;
    bool response_has_data = false;

    // Such a request counts against max_rd_atomic.
    constexpr bool has_own_response() const { return response != Kind::acknowledge; }
};

inline constexpr KindInfo kKinds[] = {
    {"unknown opcode"},
    {"SEND"},
    {"WRITE"},
    {"READ", Kind::read_response, true},
    {"atomic", Kind::atomic_acknowledge, true},
    {"ATOMIC WRITE", Kind::read_response},
    {"FLUSH", Kind::read_response},
    {"READ response"},
    {"ACK"},
    {"atomic ACK"},
    {"CNP"},
};

constexpr const KindInfo& describe(Kind kind) { return kKinds[std::to_underlying(kind)]; }
constexpr bool is_on_one_word(Kind kind) {
    return kind == Kind::atomic || kind == Kind::atomic_write;
}

// Extension headers in the order that they follow the BTH, then the other traits of an opcode.
enum Trait : uint16_t {
    kXrceth = 1 << 0,
    kDeth = 1 << 1,
    kFeth = 1 << 2,
    kReth = 1 << 3,
    kAtomicEth = 1 << 4,
    kAeth = 1 << 5,
    kAtomicAckEth = 1 << 6,
    kImmediate = 1 << 7,
    kIeth = 1 << 8,
    kPayload = 1 << 9,
    kFirst = 1 << 10,
    kLast = 1 << 11,
    kOnly = kFirst | kLast,
};

inline constexpr std::array<uint8_t, 9> kExtensionSizes{4, 8, 4, 16, 28, 4, 8, 4, 4};

struct OpcodeInfo {
    Kind kind = Kind::unknown;
    uint8_t extension_size = 0;
    uint16_t traits = 0;

    constexpr bool has(Trait trait) const { return traits & trait; }
    constexpr bool is_response() const {
        return kind == Kind::read_response || kind == Kind::acknowledge ||
               kind == Kind::atomic_acknowledge;
    }
};

inline constexpr auto kOpcodes = [] {
    using enum Operation;
    enum Reach { reliable, connected, any };
    struct Row {
        Operation operation;
        Kind kind;
        Reach reach;
        unsigned traits;
    };
    constexpr Row rows[] = {
        {send_first, Kind::send, connected, kFirst | kPayload},
        {send_middle, Kind::send, connected, kPayload},
        {send_last, Kind::send, connected, kLast | kPayload},
        {send_last_immediate, Kind::send, connected, kLast | kImmediate | kPayload},
        {send_last_invalidate, Kind::send, reliable, kLast | kIeth | kPayload},
        {send_only, Kind::send, any, kOnly | kPayload},
        {send_only_immediate, Kind::send, any, kOnly | kImmediate | kPayload},
        {send_only_invalidate, Kind::send, reliable, kOnly | kIeth | kPayload},
        {write_first, Kind::write, connected, kFirst | kReth | kPayload},
        {write_middle, Kind::write, connected, kPayload},
        {write_last, Kind::write, connected, kLast | kPayload},
        {write_last_immediate, Kind::write, connected, kLast | kImmediate | kPayload},
        {write_only, Kind::write, connected, kOnly | kReth | kPayload},
        {write_only_immediate, Kind::write, connected, kOnly | kReth | kImmediate | kPayload},
        {read_request, Kind::read, reliable, kOnly | kReth},
        {read_response_first, Kind::read_response, reliable, kFirst | kAeth | kPayload},
        {read_response_middle, Kind::read_response, reliable, kPayload},
        {read_response_last, Kind::read_response, reliable, kLast | kAeth | kPayload},
        {read_response_only, Kind::read_response, reliable, kOnly | kAeth | kPayload},
        {acknowledge, Kind::acknowledge, reliable, kOnly | kAeth},
        {atomic_acknowledge, Kind::atomic_acknowledge, reliable, kOnly | kAeth | kAtomicAckEth},
        {compare_swap, Kind::atomic, reliable, kOnly | kAtomicEth},
        {fetch_add, Kind::atomic, reliable, kOnly | kAtomicEth},
        {flush, Kind::flush, reliable, kOnly | kFeth | kReth},
        {atomic_write, Kind::atomic_write, reliable, kOnly | kReth | kPayload},
    };

    std::array<OpcodeInfo, 256> table{};
    const auto define = [&](Opcode code, Kind kind, unsigned traits) {
        OpcodeInfo& info = table[std::to_underlying(code)];
        info = {.kind = kind, .traits = static_cast<uint16_t>(traits)};
        for (unsigned bit = 0; bit < kExtensionSizes.size(); ++bit)
            if (traits & (1U << bit)) info.extension_size += kExtensionSizes[bit];
    };
    for (const auto& [operation, kind, reach, traits] : rows) {
        const bool response = OpcodeInfo{kind}.is_response();
        define(opcode(Service::rc, operation), kind, traits);
        define(opcode(Service::xrc, operation), kind, response ? traits : traits | kXrceth);
        if (reach != reliable) define(opcode(Service::uc, operation), kind, traits);
        if (reach == any) define(opcode(Service::ud, operation), kind, traits | kDeth);
    }
    define(Opcode::cnp, Kind::cnp, kOnly | kPayload);
    return table;
}();

constexpr const OpcodeInfo& describe(Opcode code) { return kOpcodes[std::to_underlying(code)]; }

// The AETH's first byte.
enum class Syndrome : uint8_t {
    ack = 0x1f,  // the low five bits say that no credits are counted
    rnr = 0x20,  // plus a delay code
    sequence_error = 0x60,
    invalid_request = 0x61,
    remote_access_error = 0x62,
    remote_operational_error = 0x63,
};

constexpr bool is_ack(Syndrome syndrome) { return syndrome <= Syndrome::ack; }
constexpr bool is_rnr(Syndrome syndrome) { return std::to_underlying(syndrome) >> 5 == 1; }
constexpr Syndrome rnr_syndrome(unsigned delay_code) { return Syndrome(0x20 | delay_code); }
constexpr unsigned rnr_delay_code(Syndrome syndrome) { return std::to_underlying(syndrome) & 31; }

}  // namespace uroce::wire
