// `uroce status`. The text leaves out counters that are 0; --json has everything.
#include "status.hpp"

#include <algorithm>

#include "abi/commands.hpp"
#include "abi/socket.hpp"
#include "base/error.hpp"
#include "base/join.hpp"

namespace uroce::cli {
namespace {

constexpr size_t kMostQpsPrinted = 16;
constexpr size_t kMostExplanationsPrinted = 16;

// A column for each key, headed by it in capitals.
std::string table_of(const Json& records, const Row& keys, size_t indent) {
    std::vector<Row> rows{keys};
    for (std::string& heading : rows[0])
        std::ranges::transform(heading, heading.begin(), ::toupper);
    for (const Json& record : records) {
        Row& row = rows.emplace_back();
        for (const std::string& key : keys) row.push_back(cell(record.at(key)));
    }
    return table(rows, indent);
}

// The numbers of an object that are not 0, as "qps 2, cqs 1".
std::string nonzero(const Json& numbers) {
    Row found;
    for (const auto& [name, value] : numbers.items())
        if (value.is_number() && value != 0) found.push_back(name + " " + cell(value));
    return found.empty() ? "none" : join(found, ", ");
}

std::string traffic(const Json& counters, const std::string& direction) {
    return fmt::format("{} in {} frames", scaled(counters.at(direction + "_bytes"), "B"),
                       scaled(counters.at(direction + "_pkts")));
}

void print_section(std::string_view title, const std::string& body) {
    if (!body.empty()) fmt::print("\n{}{}{}", title, title.empty() ? "" : "\n", body);
}

std::string event_table(const Json& counters) {
    constexpr std::string_view kRoutine[] = {"sent_pkts", "sent_bytes", "rcvd_pkts", "rcvd_bytes",
                                             "busy_cycles"};
    std::vector<Row> rows{{"COUNTER", "VALUE"}};
    for (const auto& [name, value] : counters.items())
        if (value != 0 && !std::ranges::count(kRoutine, name)) rows.push_back({name, cell(value)});
    return table(rows, 2);
}

std::string qp_table(const Json& device) {
    std::vector<Row> rows{kQpHeading};
    rows[0].insert(rows[0].end(), {"SENT", "RECEIVED", "RESENT", "DROPPED"});
    for (const Json& qp : device.at("qps")) {
        if (rows.size() > kMostQpsPrinted)
            return table(rows, 2) + fmt::format("  (the busiest {})\n", kMostQpsPrinted);
        Row& row = rows.emplace_back(identify_qp(qp));
        row.insert(row.end(), {scaled(qp.at("sent_bytes"), "B"), scaled(qp.at("rcvd_bytes"), "B"),
                               cell(qp.at("retransmitted_pkts")), cell(qp.at("dropped_pkts"))});
    }
    return table(rows, 2);
}

void print_device(const Json& device) {
    const auto field = [&](const char* key) { return cell(device.at(key)); };
    const Json& counters = device.at("counters");
    fmt::print("\n{}: link {}, MTU {} (active {}), MAC {}\n", field("name"), field("link"),
               field("mtu"), field("active_mtu"), field("mac"));
    fmt::print("  port      {}\n  objects   {}\n  sent      {}\n  received  {}\n", field("port"),
               nonzero(device.at("objects")), traffic(counters, "sent"), traffic(counters, "rcvd"));
    print_section("", table_of(device.at("gids"), {"index", "gid", "type", "vlan", "mac"}, 2));
    print_section("", qp_table(device));
    print_section("", event_table(counters));
}

void print_connection_manager(const Json& manager) {
    const std::string objects = nonzero(manager);
    const std::string messages = nonzero(manager.at("counters"));
    if (objects == "none" && messages == "none") return;
    fmt::print("\nConnection manager\n  objects   {}\n  messages  {}\n", objects, messages);
    print_section("", table_of(manager.at("listeners"), {"address", "port_space", "pid"}, 2));
}

std::string fault_table(const Json& faults, size_t indent) {
    return table_of(faults, {"hits", "rule"}, indent);
}

std::string explanation_table(const Json& all) {
    std::vector<Row> rows{{"AGO", "PID", "WHY"}};
    for (size_t i = all.size() - std::min(all.size(), kMostExplanationsPrinted); i < all.size();
         ++i)
        rows.push_back(
            {cell(all[i].at("age_s")) + " s", cell(all[i].at("pid")), cell(all[i].at("text"))});
    return table(rows, 2);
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
    if (value.is_null()) return "-";
    return printable(value.is_string() ? value.get<std::string>() : value.dump());
}

Row identify_qp(const Json& qp) {
    const auto field = [&](const char* key) { return cell(qp.at(key)); };
    const std::string peer =
        qp.at("peer").is_null() ? "-" : field("peer_qpn") + " at " + field("peer");
    return {field("qpn"), field("type"), field("state"), peer, field("pid"), field("process")};
}

void print_status(const Target& target, bool as_json) {
    const Json status = fetch_status(target);
    if (as_json) return fmt::print("{}\n", status.dump(2));
    Json summary = status;
    summary.erase("pid");
    fmt::print("Daemon {}: {}\n", cell(status.at("pid")), nonzero(summary));
    for (const Json& device : status.at("devices")) print_device(device);
    print_connection_manager(status.at("connection_manager"));
    print_section("Fault rules", fault_table(status.at("faults"), 2));
    print_section("Recent failures", explanation_table(status.at("explanations")));
}

void list_faults(const Target& target, bool as_json) {
    const Json faults = fetch_status(target).at("faults");
    fmt::print("{}", as_json ? faults.dump(2) + "\n" : fault_table(faults, 0));
}

}  // namespace uroce::cli
