// A fault rule: ACTION[,KEY=VALUE]...
#pragma once

#include <bitset>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "abi/capabilities.hpp"
#include "base/time.hpp"
#include "wire/address.hpp"

namespace uroce::fault {

enum class Action : uint8_t {
    drop,
    duplicate,
    reorder,
    corrupt,
    delay,
    ecn,
    qp_error,
    flap,
    fail,
    limit,
};

struct Rule {
    std::string text;
    Action action{};

    // Which frames or calls match.
    std::string device;
    std::optional<std::bitset<256>> opcodes;
    std::optional<uint32_t> qpn;
    std::optional<uint32_t> psn;  // counted from the connection's first
    std::optional<wire::VlanId> vlan;
    std::string verb;

    // Which of the matches are hit.
    std::optional<double> rate;
    std::optional<uint64_t> nth;
    std::optional<uint64_t> count;

    std::optional<Duration> time;
    int error = 0;
    std::vector<std::pair<abi::Capability, uint64_t>> limits;

    bool applies_to(std::string_view name) const { return device.empty() || device == name; }
    // A qp-error or flap that names no frame happens when the rule is added.
    bool is_immediate() const;
    bool concerns_frames() const { return action < Action::fail && !is_immediate(); }
    // For delay, reorder and flap, how long the effect lasts.
    Duration effect_time() const {
        return time.value_or(std::chrono::milliseconds(action == Action::flap ? 100 : 1));
    }
    // For the others, `time` is how long the rule lasts from its first hit.
    bool has_lifetime() const {
        return time && action != Action::delay && action != Action::reorder &&
               action != Action::flap;
    }
    bool operator==(const Rule&) const = default;
};

// Fails with EINVAL, naming the word at fault.
Rule parse_rule(std::string_view text);

}  // namespace uroce::fault
