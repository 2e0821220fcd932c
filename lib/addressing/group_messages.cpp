#include "addressing/group_messages.hpp"

#include "addressing/ip.hpp"

namespace uroce::addressing {
namespace {

using namespace wire;

// MLD is IGMP with longer addresses and other numbers.
struct Dialect {
    Protocol protocol;
    uint8_t query;
    uint8_t report;
    uint8_t legacy_report;
    uint8_t legacy_leave;
    size_t group_offset;  // in a query, a legacy report and a legacy leave
    size_t address_size;
    Gid routers;         // take reports
    Gid legacy_routers;  // take legacy leaves

    size_t legacy_size() const { return group_offset + address_size; }
    void append(std::vector<uint8_t>& message, const Gid& group) const {
        message.insert(message.end(), group.bytes.end() - address_size, group.bytes.end());
    }
};

constexpr Gid sibling(Gid group, uint8_t last_byte) {
    group.bytes[15] = last_byte;
    return group;
}

constexpr Dialect kIgmp{Protocol::igmp,       0x11, 0x22, 0x16, 0x17, 4, 4, sibling(kAllHosts, 22),
                        sibling(kAllHosts, 2)};
constexpr Dialect kMld{Protocol::icmpv6,     130, 143, 131, 132, 8, 16, sibling(kAllNodes, 22),
                       sibling(kAllNodes, 2)};

constexpr size_t kRecordsPerReport = 60;  // fit the smallest IPv6 MTU

void send(const Link& link, const GidEntry& from, const Dialect& dialect, const Gid& destination,
          Bytes message) {
    constexpr uint8_t kInternetworkControl = 0xc0;
    const bool ipv4 = from.address.is_ipv4();
    // Routers and switches ignore MLD from any but a link-local address.
    const bool fit = ipv4 || from.address.is_link_local();
    send_datagram(link, {.ethernet = {group_mac(destination), from.mac, from.vlan},
                         .source = fit ? from.address : Gid::link_local(from.mac),
                         .destination = destination,
                         .protocol = dialect.protocol,
                         .hop_limit = 1,
                         .traffic_class = ipv4 ? kInternetworkControl : uint8_t{0},
                         .router_alert = true,
                         .message = message});
}

void send_legacy(const Link& link, const GidEntry& from, const Dialect& dialect,
                 const GroupRecord& record) {
    const bool left = record.news == GroupNews::left;
    std::vector<uint8_t> message{left ? dialect.legacy_leave : dialect.legacy_report};
    message.resize(dialect.group_offset);
    dialect.append(message, record.group);
    send(link, from, dialect, left ? dialect.legacy_routers : record.group, message);
}

void send_report(const Link& link, const GidEntry& from, const Dialect& dialect,
                 std::span<const GroupRecord> records) {
    std::vector<uint8_t> message{dialect.report, 0, 0, 0, 0, 0, 0, 0};
    store16(&message[6], records.size());
    for (const GroupRecord& record : records) {
        message.insert(message.end(), {static_cast<uint8_t>(record.news), 0, 0, 0});
        dialect.append(message, record.group);
    }
    send(link, from, dialect, dialect.routers, message);
}

}  // namespace

std::optional<GroupQuery> parse_group_query(const Datagram& datagram) {
    const bool ipv4 = datagram.source.is_ipv4();
    const Dialect& dialect = ipv4 ? kIgmp : kMld;
    const Bytes bytes = datagram.message;
    if (datagram.protocol != dialect.protocol || bytes[0] != dialect.query ||
        bytes.size() < dialect.legacy_size())
        return std::nullopt;

    const uint8_t* address = &bytes[dialect.group_offset];
    const Gid group = ipv4 ? Gid::from_ipv4(address) : Gid::from_bytes(address);
    // Large codes are floating-point numbers, which stand for no less than they read as integers.
    const std::chrono::milliseconds max_response_time(ipv4 ? bytes[1] * 100 : load16(&bytes[4]));
    return GroupQuery{is_unspecified(group) ? std::nullopt : std::optional(group),
                      max_response_time, bytes.size() == dialect.legacy_size()};
}

void send_group_reports(const Link& link, const GidEntry& from,
                        std::span<const GroupRecord> records, bool legacy) {
    const Dialect& dialect = from.address.is_ipv4() ? kIgmp : kMld;
    if (legacy) {
        for (const GroupRecord& record : records) send_legacy(link, from, dialect, record);
        return;
    }
    for (size_t at = 0; at < records.size(); at += kRecordsPerReport)
        send_report(link, from, dialect,
                    records.subspan(at, std::min(kRecordsPerReport, records.size() - at)));
}

}  // namespace uroce::addressing
