#include "transport/qp_transitions.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <optional>

#include "abi/limits.hpp"
#include "base/error.hpp"

namespace uroce::transport {
namespace {

// One field of ibv_qp_attr, the mask bit that selects it, and its valid values.
struct Attribute {
    uint32_t bit;
    std::string_view bit_name;
    std::string_view name;
    size_t offset;
    size_t size;
    uint32_t lowest = 0;
    uint32_t highest = UINT32_MAX;
};

#define FIELD(bit, field) \
    bit, #bit, #field, offsetof(ibv_qp_attr, field), sizeof(ibv_qp_attr::field)
constexpr Attribute kAttributes[] = {
    {FIELD(IBV_QP_CUR_STATE, cur_qp_state)},
    {FIELD(IBV_QP_EN_SQD_ASYNC_NOTIFY, en_sqd_async_notify)},
    {FIELD(IBV_QP_ACCESS_FLAGS, qp_access_flags)},
    {FIELD(IBV_QP_PKEY_INDEX, pkey_index), 0, 0},
    {FIELD(IBV_QP_PORT, port_num), 1, 1},
    {FIELD(IBV_QP_QKEY, qkey)},
    {FIELD(IBV_QP_AV, ah_attr)},
    {FIELD(IBV_QP_PATH_MTU, path_mtu), IBV_MTU_256, IBV_MTU_4096},
    {FIELD(IBV_QP_TIMEOUT, timeout), 0, 31},
    {FIELD(IBV_QP_RETRY_CNT, retry_cnt), 0, 7},
    {FIELD(IBV_QP_RNR_RETRY, rnr_retry), 0, 7},
    {FIELD(IBV_QP_RQ_PSN, rq_psn)},
    {FIELD(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic), 0, abi::kMaxReadsAndAtomics},
    {FIELD(IBV_QP_ALT_PATH, alt_ah_attr)},
    {FIELD(IBV_QP_ALT_PATH, alt_pkey_index), 0, 0},
    {FIELD(IBV_QP_ALT_PATH, alt_port_num), 1, 1},
    {FIELD(IBV_QP_ALT_PATH, alt_timeout), 0, 31},
    {FIELD(IBV_QP_MIN_RNR_TIMER, min_rnr_timer), 0, 31},
    {FIELD(IBV_QP_SQ_PSN, sq_psn)},
    {FIELD(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic), 0, abi::kMaxReadsAndAtomics},
    {FIELD(IBV_QP_PATH_MIG_STATE, path_mig_state), IBV_MIG_MIGRATED, IBV_MIG_ARMED},
    {FIELD(IBV_QP_CAP, cap)},
    {FIELD(IBV_QP_DEST_QPN, dest_qp_num), 0, wire::kMask24},
    {FIELD(IBV_QP_RATE_LIMIT, rate_limit)},
};
#undef FIELD

// A mask, as the parts that belong to datagram QPs, to connected ones, and to each reliable half.
struct Masks {
    uint32_t datagram = 0;
    uint32_t connected = 0;
    uint32_t requester = 0;
    uint32_t responder = 0;

    uint32_t of(ibv_qp_type type) const {
        if (type == IBV_QPT_UD) return datagram;
        const bool requests = type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND;
        const bool responds = type == IBV_QPT_RC || type == IBV_QPT_XRC_RECV;
        return connected | (requests ? requester : 0) | (responds ? responder : 0);
    }
};

struct Transition {
    ibv_qp_state from;
    ibv_qp_state to;
    Masks required;
    Masks optional;
};

constexpr uint32_t kRetries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
constexpr Masks kInitial{IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
                         IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS};
constexpr Masks kWhileRunning{IBV_QP_CUR_STATE | IBV_QP_QKEY | IBV_QP_RATE_LIMIT,
                              IBV_QP_CUR_STATE | IBV_QP_ALT_PATH | IBV_QP_ACCESS_FLAGS |
                                  IBV_QP_PATH_MIG_STATE | IBV_QP_RATE_LIMIT,
                              0, IBV_QP_MIN_RNR_TIMER};

constexpr Transition kTransitions[] = {
    {IBV_QPS_RESET, IBV_QPS_INIT, kInitial, {}},
    {IBV_QPS_INIT, IBV_QPS_INIT, {}, kInitial},
    {IBV_QPS_INIT,
     IBV_QPS_RTR,
     {0, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN, 0,
      IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER},
     {IBV_QP_PKEY_INDEX | IBV_QP_QKEY, IBV_QP_ALT_PATH | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX}},
    {IBV_QPS_RTR,
     IBV_QPS_RTS,
     {IBV_QP_SQ_PSN, IBV_QP_SQ_PSN, kRetries | IBV_QP_MAX_QP_RD_ATOMIC, IBV_QP_TIMEOUT},
     kWhileRunning},
    {IBV_QPS_RTS, IBV_QPS_RTS, {}, kWhileRunning},
    {IBV_QPS_RTS, IBV_QPS_SQD, {}, {IBV_QP_EN_SQD_ASYNC_NOTIFY, IBV_QP_EN_SQD_ASYNC_NOTIFY}},
    {IBV_QPS_SQD, IBV_QPS_RTS, {}, kWhileRunning},
    {IBV_QPS_SQD,
     IBV_QPS_SQD,
     {},
     {IBV_QP_PKEY_INDEX | IBV_QP_QKEY,
      IBV_QP_AV | IBV_QP_ALT_PATH | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PATH_MIG_STATE,
      IBV_QP_PORT | kRetries | IBV_QP_MAX_QP_RD_ATOMIC,
      IBV_QP_PORT | IBV_QP_TIMEOUT | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER}},
    {IBV_QPS_SQE,
     IBV_QPS_RTS,
     {},
     {IBV_QP_CUR_STATE | IBV_QP_QKEY, IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS}},
};

std::optional<Transition> find_transition(ibv_qp_state from, ibv_qp_state to) {
    if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET))
        return Transition{from, to};
    for (const Transition& transition : kTransitions)
        if (transition.from == from && transition.to == to) return transition;
    return std::nullopt;
}

std::string name_of_first(uint32_t bits) {
    for (const Attribute& attribute : kAttributes)
        if (bits & attribute.bit) return std::string(attribute.bit_name);
    return fmt::format("mask {:#x}", bits);
}

// Fields may hold values that their enum types can't, so they are read as plain numbers.
uint32_t number_at(const ibv_qp_attr& attributes, size_t offset, size_t size) {
    uint32_t value = 0;
    std::memcpy(&value, reinterpret_cast<const char*>(&attributes) + offset,
                std::min(size, sizeof value));
    return value;
}

}  // namespace

std::string_view name_of(ibv_qp_state state) {
    constexpr std::array kNames{"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"};
    return kNames.at(state);
}

ibv_qp_state check_modify(uint32_t qpn, ibv_qp_type type, ibv_qp_state current,
                          const ibv_qp_attr& attributes, uint32_t mask, wire::Mtu active_mtu) {
    const uint32_t state = number_at(attributes, offsetof(ibv_qp_attr, qp_state), sizeof state);
    if ((mask & IBV_QP_STATE) && state > IBV_QPS_ERR)
        fail_naming_call(EINVAL, "modify QP {}: {} is not a state", qpn, state);
    const ibv_qp_state next = mask & IBV_QP_STATE ? attributes.qp_state : current;
    const auto fail_modify = [&](const std::string& reason) {
        fail_naming_call(EINVAL, "modify QP {} {} to {}: {}", qpn, name_of(current), name_of(next),
                         reason);
    };

    const std::optional<Transition> transition = find_transition(current, next);
    if (!transition) fail_modify("there is no such transition");
    const uint32_t required = transition->required.of(type);
    if (const uint32_t missing = required & ~mask)
        fail_modify(name_of_first(missing) + " is missing");
    if (const uint32_t extra = mask & ~(IBV_QP_STATE | required | transition->optional.of(type)))
        fail_modify(name_of_first(extra) + " is not allowed");

    for (const Attribute& attribute : kAttributes) {
        const uint32_t value = number_at(attributes, attribute.offset, attribute.size);
        if ((mask & attribute.bit) && (value < attribute.lowest || value > attribute.highest))
            fail_modify(fmt::format("{} is {}, outside {} to {}", attribute.name, value,
                                    attribute.lowest, attribute.highest));
    }
    if ((mask & IBV_QP_PATH_MTU) && attributes.path_mtu > active_mtu.code())
        fail_modify(fmt::format("path MTU {} is above the port's active MTU {}",
                                wire::Mtu(attributes.path_mtu).bytes(), active_mtu.bytes()));
    return next;
}

std::vector<std::string> fit_attributes(ibv_qp_attr& attributes, uint32_t mask,
                                        wire::Mtu active_mtu) {
    constexpr uint32_t kTruncated = kRetries | IBV_QP_MIN_RNR_TIMER;
    std::vector<std::string> changes;
    for (const Attribute& attribute : kAttributes) {
        const uint32_t value = number_at(attributes, attribute.offset, attribute.size);
        if (!(mask & attribute.bit & kTruncated) || value <= attribute.highest) continue;
        const uint8_t low_bits = value & attribute.highest;
        reinterpret_cast<uint8_t*>(&attributes)[attribute.offset] = low_bits;
        changes.push_back(fmt::format("{} is {}, above {}, and counts as {}", attribute.name, value,
                                      attribute.highest, low_bits));
    }
    const uint32_t mtu = number_at(attributes, offsetof(ibv_qp_attr, path_mtu), sizeof mtu);
    if ((mask & IBV_QP_PATH_MTU) && mtu <= IBV_MTU_4096 && mtu > uint32_t{active_mtu.code()}) {
        changes.push_back(
            fmt::format("path MTU {} is above the port's active MTU, and counts as {}",
                        wire::Mtu(attributes.path_mtu).bytes(), active_mtu.bytes()));
        attributes.path_mtu = static_cast<ibv_mtu>(active_mtu.code());
    }
    return changes;
}

void copy_attributes(ibv_qp_attr& to, const ibv_qp_attr& from, uint32_t mask) {
    for (const Attribute& attribute : kAttributes)
        if (mask & attribute.bit)
            std::memcpy(reinterpret_cast<char*>(&to) + attribute.offset,
                        reinterpret_cast<const char*>(&from) + attribute.offset, attribute.size);
}

}  // namespace uroce::transport
