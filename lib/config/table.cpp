#include "config/table.hpp"

#include <algorithm>
#include <numeric>

#include "base/join.hpp"
#include "config/values.hpp"

namespace uroce::config {
namespace {

size_t edit_distance(std::string_view from, std::string_view to) {
    std::vector<size_t> row(to.size() + 1);
    std::iota(row.begin(), row.end(), 0);
    for (const char letter : from) {
        size_t diagonal = row[0]++;
        for (size_t i = 1; i < row.size(); ++i) {
            const size_t replaced = diagonal + (letter != to[i - 1]);
            diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
        }
    }
    return row.back();
}

bool has(const Section& section, std::string_view key) {
    return std::ranges::count(section.keys, key) != 0;
}

std::string likely_fix(std::string_view key, const Section& section,
                       std::initializer_list<const Section*> all) {
    for (const Section* other : all)
        if (has(*other, key)) return fmt::format("it belongs in {}", other->title);
    const auto distance = [key](std::string_view known) { return edit_distance(key, known); };
    const std::string_view nearest = std::ranges::min(section.keys, {}, distance);
    if (distance(nearest) <= std::min<size_t>(2, nearest.size() / 2) || key.starts_with(nearest))
        return fmt::format("did you mean {}?", quote(nearest));
    return fmt::format("the keys there are {}", join(section.keys, ", "));
}

}  // namespace

void fail_at(const toml::source_region& place, std::string_view reason) {
    fail(EINVAL, "{}:{}: {}", *place.path, place.begin.line, reason);
}

std::string_view Value::text() const {
    if (!node_->is_string()) fail(fmt::format("{} must be one string, in quotes", key_));
    return node_->as_string()->get();
}

bool Value::flag() const {
    if (!node_->is_boolean()) fail(fmt::format("{} must be true or false, without quotes", key_));
    return node_->as_boolean()->get();
}

int64_t Value::integer() const {
    if (!node_->is_integer()) fail(fmt::format("{} must be a whole number, without quotes", key_));
    return node_->as_integer()->get();
}

uint32_t Value::integer(uint32_t lowest, uint32_t highest) const {
    const int64_t number = integer();
    if (number < lowest || number > highest)
        fail(fmt::format("{} is {}; it must be {} to {}", key_, number, lowest, highest));
    return number;
}

size_t Value::choice(std::initializer_list<std::string_view> words) const {
    const auto* found = std::ranges::find(words, lower_case(node_->value_or("")));
    if (found == words.end())
        fail(fmt::format("{} must be \"{}\"{}", key_, join(words, "\" or \""),
                         node_->is_string() ? ", not " + quote(text()) : ""));
    return found - words.begin();
}

std::vector<Value> Value::list() const {
    if (!node_->is_array()) return {*this};
    std::vector<Value> values;
    for (const toml::node& element : *node_->as_array()) values.emplace_back(key_, element);
    return values;
}

Table::Table(const Value& value, const Section& section, std::initializer_list<const Section*> all)
    : self_(value), title_(section.title) {
    if (!value.node().is_table())
        value.fail(fmt::format("expected a table; write {} on a line, and its keys ({}) below it",
                               title_, join(section.keys, ", ")));
    for (const auto& [written, node] : *value.node().as_table()) {
        const std::string key = lower_case(written.str());
        if (!has(section, key))
            fail_at(written.source(), fmt::format("unknown key {} in {}; {}", quote(written.str()),
                                                  title_, likely_fix(key, section, all)));
        if (const auto [other, added] = values_.try_emplace(key, key, node); !added)
            fail_at(written.source(),
                    fmt::format("{} is spelled another way on line {}; keep to one", key,
                                other->second.line()));
    }
}

std::optional<Value> Table::find(const std::string& key) const {
    const auto found = values_.find(key);
    return found == values_.end() ? std::nullopt : std::optional(found->second);
}

Value Table::require(const std::string& key, std::string_view example) const {
    const auto value = find(key);
    if (!value)
        self_.fail(
            fmt::format("{} has no {}; add a line like {} = {}", title_, key, key, quote(example)));
    return *value;
}

std::vector<Value> Table::list(const std::string& key) const {
    const auto value = find(key);
    return value ? value->list() : std::vector<Value>{};
}

}  // namespace uroce::config
