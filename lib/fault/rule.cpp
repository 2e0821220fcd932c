#include "fault/rule.hpp"

#include <charconv>
#include <cstring>

#include "abi/commands.hpp"
#include "base/error.hpp"
#include "base/text.hpp"
#include "wire/numbers.hpp"
#include "wire/opcode.hpp"

namespace uroce::fault {
namespace {

using wire::Kind;

template <class Value>
using Word = std::pair<std::string_view, Value>;

constexpr Word<Action> kActions[] = {
    {"drop", Action::drop},         {"duplicate", Action::duplicate}, {"reorder", Action::reorder},
    {"corrupt", Action::corrupt},   {"delay", Action::delay},         {"ecn", Action::ecn},
    {"qp-error", Action::qp_error}, {"flap", Action::flap},           {"fail", Action::fail},
    {"limit", Action::limit},
};

constexpr Word<Kind> kKinds[] = {
    {"send", Kind::send},
    {"write", Kind::write},
    {"read", Kind::read},
    {"read-response", Kind::read_response},
    {"atomic", Kind::atomic},
    {"atomic-write", Kind::atomic_write},
    {"flush", Kind::flush},
    {"ack", Kind::acknowledge},
    {"atomic-ack", Kind::atomic_acknowledge},
    {"cnp", Kind::cnp},
};

constexpr Word<double> kNanoseconds[] = {{"ns", 1}, {"us", 1e3}, {"ms", 1e6}, {"s", 1e9}};

constexpr Word<int> kErrors[] = {
    {"enomem", ENOMEM}, {"einval", EINVAL},       {"eagain", EAGAIN},
    {"eio", EIO},       {"eperm", EPERM},         {"ebusy", EBUSY},
    {"efault", EFAULT}, {"etimedout", ETIMEDOUT}, {"eopnotsupp", EOPNOTSUPP},
};

// Words match in either case, with '-' or '_'.
std::string folded(std::string_view word) {
    std::string text = lower_case(word);
    std::ranges::replace(text, '_', '-');
    return text;
}

template <class Table>
auto& find_in(const Table& table, std::string_view word, std::string_view kind) {
    std::string known;
    for (const auto& entry : table) {
        if (folded(entry.first) == folded(word)) return entry;
        known += fmt::format("{}{}", known.empty() ? "" : ", ", entry.first);
    }
    fail(EINVAL, "{} is not {}; use one of {}", quote(word), kind, known);
}

uint64_t parse_integer(std::string_view text, uint64_t lowest, uint64_t highest) {
    std::string_view digits = text.substr(text.starts_with('+'));
    const bool hex = lower_case(digits).starts_with("0x");
    digits.remove_prefix(hex ? 2 : 0);
    uint64_t value = 0;
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value, hex ? 16 : 10);
    if (error != std::errc() || end != digits.end() || value < lowest || value > highest)
        fail(EINVAL, "{} is not a whole number from {} to {}", quote(text), lowest, highest);
    return value;
}

// Returns the number, which is negative if there is none, and what follows it.
std::pair<double, std::string_view> split_number(std::string_view text) {
    double value = -1;
    const char* end = std::from_chars(text.begin(), text.end(), value).ptr;
    return {value, trim({end, text.end()})};
}

double parse_rate(std::string_view text) {
    auto [value, unit] = split_number(text);
    if (unit == "%") value /= 100;
    if (!(value >= 0 && value <= 1) || !(unit.empty() || unit == "%"))
        fail(EINVAL, "{} is not a rate from 0 to 1, such as 0.01 or 1%", quote(text));
    return value;
}

Duration parse_time(std::string_view text) {
    const auto [value, unit] = split_number(text);
    if (unit.empty() || !(value >= 0))
        fail(EINVAL, "{} is not a time with its unit, such as 500us or 20ms", quote(text));
    const double nanoseconds = value * find_in(kNanoseconds, unit, "a unit of time").second;
    if (nanoseconds > 3600e9) fail(EINVAL, "{} is more than an hour", quote(text));
    return Duration(static_cast<int64_t>(nanoseconds));
}

std::bitset<256> parse_opcodes(std::string_view text) {
    std::bitset<256> opcodes;
    if (!text.empty() && std::isdigit(static_cast<unsigned char>(text[0])))
        return opcodes.set(parse_integer(text, 0, 255));
    const Kind kind = find_in(kKinds, text, "an opcode's number or name").second;
    for (size_t code = 0; code < opcodes.size(); ++code)
        opcodes[code] = wire::kOpcodes[code].kind == kind;
    return opcodes;
}

std::string parse_verb(std::string_view text) {
    std::vector<Word<bool>> verbs;
    for (const std::string_view verb : abi::kFallibleVerbs) verbs.emplace_back(verb, true);
    return std::string(find_in(verbs, text.substr(folded(text).starts_with("ibv-") ? 4 : 0),
                               "a verb that can fail")
                           .first);
}

constexpr std::pair<std::string_view, abi::Capability> kLimitNames[] = {
    {"max_qp", &abi::Capabilities::max_qp},
    {"max_srq", &abi::Capabilities::max_srq},
    {"max_cq", &abi::Capabilities::max_cq},
    {"max_pd", &abi::Capabilities::max_pd},
    {"max_ah", &abi::Capabilities::max_ah},
    {"max_mr", &abi::Capabilities::max_mr},
    {"max_mw", &abi::Capabilities::max_mw},
    {"max_qp_wr", &abi::Capabilities::max_qp_wr},
    {"max_srq_wr", &abi::Capabilities::max_srq_wr},
    {"max_cqe", &abi::Capabilities::max_cqe},
    {"max_sge", &abi::Capabilities::max_sge},
    {"max_inline_data", &abi::Capabilities::max_inline_data},
    {"max_qp_rd_atom", &abi::Capabilities::max_qp_rd_atom},
    {"max_mr_size", &abi::Capabilities::max_mr_size},
};

enum Scope : uint8_t { kFrames = 1, kCalls = 2, kLimits = 4 };

struct Key {
    unsigned scopes;
    void (*read)(Rule&, std::string_view);
};

// clang-format off
constexpr Word<Key> kKeys[] = {
    {"rate", {kFrames | kCalls, [](Rule& r, auto v) { r.rate = parse_rate(v); }}},
    {"nth", {kFrames | kCalls, [](Rule& r, auto v) { r.nth = parse_integer(v, 1, INT64_MAX); }}},
    {"count", {kFrames | kCalls, [](Rule& r, auto v) { r.count = parse_integer(v, 1, INT64_MAX); }}},
    {"opcode", {kFrames, [](Rule& r, auto v) { r.opcodes = parse_opcodes(v); }}},
    {"qpn", {kFrames, [](Rule& r, auto v) { r.qpn = parse_integer(v, 1, wire::kMask24); }}},
    {"psn", {kFrames, [](Rule& r, auto v) { r.psn = parse_integer(v, 0, wire::kMask24); }}},
    {"vlan", {kFrames, [](Rule& r, auto v) { r.vlan.emplace(parse_integer(v, 0, wire::VlanId::kHighest)); }}},
    {"device", {kFrames | kCalls | kLimits, [](Rule& r, auto v) { r.device = v; }}},
    {"time", {kFrames, [](Rule& r, auto v) { r.time = parse_time(v); }}},
    {"verb", {kCalls, [](Rule& r, auto v) { r.verb = parse_verb(v); }}},
    {"errno", {kCalls, [](Rule& r, auto v) { r.error = find_in(kErrors, v, "an error").second; }}},
};
// clang-format on

void read_setting(Rule& rule, std::string_view setting, std::vector<std::string_view>& seen) {
    const size_t equals = setting.find('=');
    const std::string_view name = trim(setting.substr(0, equals));
    const std::string_view value = equals == setting.npos ? "" : trim(setting.substr(equals + 1));
    if (value.empty()) fail(EINVAL, "{} is not KEY=VALUE", quote(setting));

    const Scope scope = rule.action == Action::limit  ? kLimits
                        : rule.action == Action::fail ? kCalls
                                                      : kFrames;
    if (scope == kLimits && folded(name) != "device") {
        const abi::Capability limit = find_in(kLimitNames, name, "a limit").second;
        rule.limits.emplace_back(limit, parse_integer(value, 0, abi::Capabilities().*limit));
        return;
    }
    std::vector<Word<Key>> keys;
    std::ranges::copy_if(kKeys, std::back_inserter(keys),
                         [&](const Word<Key>& key) { return key.second.scopes & scope; });
    const auto [known_as, key] = find_in(keys, name, "a key of this action");
    if (std::ranges::count(seen, known_as)) fail(EINVAL, "{} is given twice", quote(name));
    seen.push_back(known_as);
    key.read(rule, value);
}

Rule read_rule(std::string_view text) {
    Rule rule{.text = std::string(text), .error = ENOMEM};
    size_t comma = text.find(',');
    rule.action = find_in(kActions, trim(text.substr(0, comma)), "an action").second;
    std::vector<std::string_view> seen;
    while (comma != text.npos) {
        text.remove_prefix(comma + 1);
        comma = text.find(',');
        read_setting(rule, trim(text.substr(0, comma)), seen);
    }

    if (rule.action == Action::fail && rule.verb.empty())
        fail(EINVAL, "\"fail\" needs a verb, as in fail,verb=reg_mr,nth=3");
    if (rule.action == Action::limit && rule.limits.empty())
        fail(EINVAL, "\"limit\" needs a limit, as in limit,max_qp=16");
    if (rule.action == Action::qp_error && rule.is_immediate() && !rule.qpn)
        fail(EINVAL, "\"qp-error\" needs a QP or a frame, as in qp-error,qpn=18 or qp-error,nth=5");
    return rule;
}

}  // namespace

bool Rule::is_immediate() const {
    return (action == Action::qp_error || action == Action::flap) && !opcodes && !psn && !vlan &&
           !nth && !rate;
}

Rule parse_rule(std::string_view text) {
    try {
        return read_rule(trim(text));
    } catch (const Error& error) {
        fail(EINVAL, "fault rule {}: {}", quote(text), error.what());
    }
}

}  // namespace uroce::fault
