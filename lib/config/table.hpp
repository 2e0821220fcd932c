// A strict view of a TOML document, whose errors name the file and line.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Some damaged files fail an assertion of toml++ 3.3, just before it would report their error.
#define TOML_ASSERT(condition) static_assert(true)
#include <toml++/toml.h>

#include "base/error.hpp"

namespace uroce::config {

[[noreturn]] void fail_at(const toml::source_region& place, std::string_view reason);

class Value {
public:
    Value(std::string key, const toml::node& node) : key_(std::move(key)), node_(&node) {}

    const toml::node& node() const { return *node_; }
    uint32_t line() const { return node_->source().begin.line; }
    [[noreturn]] void fail(std::string_view why) const { config::fail_at(node_->source(), why); }

    std::string_view text() const;
    bool flag() const;
    int64_t integer() const;
    uint32_t integer(uint32_t lowest, uint32_t highest) const;
    // The position of the value among `words`, in either letter case.
    size_t choice(std::initializer_list<std::string_view> words) const;
    // One value counts as a list of one.
    std::vector<Value> list() const;

    // Gives the error of `convert` this value's place.
    template <class Convert, class... Args>
    auto convert(Convert convert, const Args&... args) const {
        try {
            return convert(args...);
        } catch (const Error& error) {
            fail(error.what());
        }
    }
    template <class Parser, class... Args>
    auto parse(Parser parser, const Args&... args) const {
        return convert(parser, text(), args...);
    }

private:
    std::string key_;
    const toml::node* node_;
};

struct Section {
    std::string_view title;
    std::vector<std::string_view> keys;
};

class Table {
public:
    // Fails on keys that `section` lacks, and looks for their right place in `all`.
    Table(const Value& value, const Section& section, std::initializer_list<const Section*> all);

    std::optional<Value> find(const std::string& key) const;
    Value require(const std::string& key, std::string_view example) const;
    std::vector<Value> list(const std::string& key) const;

private:
    Value self_;
    std::string_view title_;
    std::map<std::string, Value> values_;
};

}  // namespace uroce::config
