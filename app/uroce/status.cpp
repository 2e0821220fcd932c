// Prints the daemon's JSON by its shape, so that a new field or counter needs no change here.
#include "status.hpp"

#include <algorithm>

#include "abi/commands.hpp"
#include "abi/socket.hpp"
#include "base/error.hpp"

namespace uroce::cli {
namespace {

constexpr size_t kMostQpsPrinted = 16;

bool is_nested(const Json& value) { return value.is_structured() && !value.empty(); }

void print_table(const Json& records, size_t indent) {
    Row heading;
    for (const auto& field : records[0].items()) heading.push_back(field.key());
    std::vector<Row> rows{heading};
    for (const Json& record : records) {
        Row& row = rows.emplace_back();
        for (const std::string& key : heading) row.push_back(cell(record.value(key, Json())));
    }
    print_rows(rows, indent);
}

void print_object(const Json& object, size_t indent) {
    std::vector<Row> rows;
    for (const auto& [key, value] : object.items())
        if (!is_nested(value) && key != "name") rows.push_back({key, cell(value)});
    print_rows(rows, indent);

    for (const auto& [key, value] : object.items()) {
        if (!is_nested(value)) continue;
        if (value.is_array() && value[0].contains("name")) {
            for (const Json& element : value) {
                fmt::print("\n{:{}}{}\n", "", indent, cell(element.at("name")));
                print_object(element, indent + 2);
            }
            continue;
        }
        fmt::print("{}{:{}}{}\n", indent ? "" : "\n", "", indent, key);
        (value.is_array() ? print_table : print_object)(value, indent + 2);
    }
}

// People want what has happened; scripts get everything from --json.
void shorten(Json& status) {
    for (Json& device : status.at("devices")) {
        Json counted = Json::object();
        for (const auto& [name, value] : device.at("counters").items())
            if (value != 0 || name.ends_with("_pkts")) counted[name] = value;
        device["counters"] = counted;
        auto& qps = device.at("qps").get_ref<Json::array_t&>();
        qps.resize(std::min(qps.size(), kMostQpsPrinted));
    }
}

}  // namespace

Json fetch_status(const Target& target) {
    std::vector<Fd> files;
    abi::call(target.connect().get(), abi::Status{}, {}, &files);
    std::string text;
    char block[4096];
    while (const ssize_t size =
               check(::read(files.at(0).get(), block, sizeof block), "read the status"))
        text.append(block, size);
    return Json::parse(text);
}

std::string cell(const Json& value) {
    if (value.is_null() || (value.is_structured() && value.empty())) return "-";
    if (!value.is_string()) return value.dump();
    std::string text = value;
    std::ranges::replace_if(text, [](char c) { return c < ' ' || c > '~'; }, '?');
    return text;
}

void print_rows(const std::vector<Row>& rows, size_t indent) {
    std::vector<size_t> widths;
    for (const Row& row : rows) {
        widths.resize(std::max(widths.size(), row.size()));
        for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
    }
    for (const Row& row : rows) {
        std::string line(indent, ' ');
        for (size_t i = 0; i < row.size(); ++i)
            line +=
                row[i] + std::string(i + 1 < row.size() ? widths[i] + 2 - row[i].size() : 0, ' ');
        fmt::print("{}\n", line);
    }
}

void print_status(const Target& target, bool as_json) {
    Json status = fetch_status(target);
    if (as_json) return fmt::print("{}\n", status.dump(2));
    shorten(status);
    print_object(status, 0);
}

void list_faults(const Target& target, bool as_json) {
    const Json faults = fetch_status(target).at("faults");
    if (as_json) return fmt::print("{}\n", faults.dump(2));
    if (!faults.empty()) print_table(faults, 0);
}

}  // namespace uroce::cli
