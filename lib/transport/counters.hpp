// What a device counts. Where Linux has a name for a counter, this is that name.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <utility>

namespace uroce::transport {

// clang-format off
#define UROCE_COUNTERS(COUNTER)         \
    COUNTER(sent_pkts)                  \
    COUNTER(sent_bytes)                 \
    COUNTER(rcvd_pkts)                  \
    COUNTER(rcvd_bytes)                 \
    COUNTER(retransmitted_pkts)         \
    COUNTER(duplicate_request)          \
    COUNTER(out_of_sequence)            \
    COUNTER(packet_seq_err)             \
    COUNTER(implied_nak_seq_err)        \
    COUNTER(local_ack_timeout_err)      \
    COUNTER(rcvd_rnr_err)               \
    COUNTER(send_rnr_err)               \
    COUNTER(out_of_buffer)              \
    COUNTER(req_cqe_error)              \
    COUNTER(resp_cqe_error)             \
    COUNTER(np_ecn_marked_roce_packets) \
    COUNTER(np_cnp_sent)                \
    COUNTER(rp_cnp_handled)             \
    COUNTER(rp_cnp_ignored)             \
    COUNTER(rx_drop_malformed)          \
    COUNTER(rx_drop_other_protocol)     \
    COUNTER(rx_drop_other_mac)          \
    COUNTER(rx_drop_other_vlan)         \
    COUNTER(rx_drop_unknown_gid)        \
    COUNTER(rx_drop_icrc)               \
    COUNTER(rx_drop_unknown_qp)         \
    COUNTER(rx_drop_qp_not_ready)       \
    COUNTER(rx_drop_wrong_service)      \
    COUNTER(rx_drop_wrong_path)         \
    COUNTER(rx_drop_pkey)               \
    COUNTER(rx_drop_qkey)               \
    COUNTER(rx_drop_refused)            \
    COUNTER(rx_drop_stale_response)     \
    COUNTER(rx_drop_link_down)          \
    COUNTER(rx_drop_switch_queue)       \
    COUNTER(rx_bad_icrc_accepted)       \
    COUNTER(rx_drop_overload)           \
    COUNTER(tx_drop_no_neighbor)        \
    COUNTER(tx_drop_link_down)          \
    COUNTER(tx_drop_overload)           \
    COUNTER(tx_waits_for_buffers)       \
    COUNTER(dma_helper_bursts)
// clang-format on

#define UROCE_ENUMERATOR(name) name,
#define UROCE_NAME(name) std::string_view(#name),
enum class Counter : uint8_t { UROCE_COUNTERS(UROCE_ENUMERATOR) };
inline constexpr std::array kCounterNames{UROCE_COUNTERS(UROCE_NAME)};
#undef UROCE_NAME
#undef UROCE_ENUMERATOR
#undef UROCE_COUNTERS

struct Counters {
    std::array<uint64_t, kCounterNames.size()> values{};

    uint64_t& operator[](Counter counter) { return values[std::to_underlying(counter)]; }
    Counters& operator+=(const Counters& other) {
        for (size_t i = 0; i < values.size(); ++i) values[i] += other.values[i];
        return *this;
    }
};

// Bytes are those of whole frames.
struct QpCounters {
    uint64_t sent_pkts = 0;
    uint64_t sent_bytes = 0;
    uint64_t rcvd_pkts = 0;
    uint64_t rcvd_bytes = 0;
    uint64_t retransmitted_pkts = 0;
    uint64_t dropped_pkts = 0;  // of those received
};

}  // namespace uroce::transport
