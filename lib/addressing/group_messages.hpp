// The messages of IGMP versions 2 and 3 and MLD versions 1 and 2 (RFC 2236, 3376, 2710, 3810).
#pragma once

#include <optional>
#include <span>

#include "addressing/datagram.hpp"
#include "base/time.hpp"

namespace uroce::addressing {

struct GroupQuery {
    std::optional<wire::Gid> group;  // every group if unset
    Duration max_response_time{};
    bool legacy = false;  // IGMPv2 or MLDv1
};

// The values are those of a group record with no sources.
enum class GroupNews : uint8_t { member = 2, left = 3, joined = 4 };

struct GroupRecord {
    wire::Gid group;
    GroupNews news{};
};

std::optional<GroupQuery> parse_group_query(const Datagram& datagram);
// IGMP from an IPv4 entry and MLD from an IPv6 one, in as many frames as the records need.
void send_group_reports(const Link& link, const GidEntry& from,
                        std::span<const GroupRecord> records, bool legacy);

}  // namespace uroce::addressing
