// One device's addressing, for the single-threaded control plane. Settings, frames and the time go
// in; paths and frames come out.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "addressing/gid_table.hpp"
#include "addressing/path.hpp"
#include "addressing/receive_filter.hpp"
#include "addressing/settings.hpp"
#include "base/time.hpp"

namespace uroce::addressing {

struct PathRequest {
    uint32_t gid_index = 0;
    wire::Gid destination;
    uint32_t flow_label = 0;
    uint8_t hop_limit = 0;  // to a unicast address, 0 and 1 become 64 on the wire, as on Linux
    uint8_t traffic_class = 0;
    uint8_t sl = 0;
    uint16_t udp_source_port = 0;  // from the flow label if 0
};

class Stack {
public:
    // Puts a frame on the port. It must not call back into the stack.
    using Send = std::function<void(wire::Bytes frame)>;
    // May call back into the stack.
    using Resolved = std::function<void(bool reachable)>;

    // Throws as configure does. Sends nothing.
    Stack(Settings settings, Send send);
    ~Stack();

    // Returns whether the GID table changed, and with it filter() and perhaps macs(). Throws
    // ENOSPC for a full table, EEXIST for a duplicate or EINVAL, and has then changed nothing.
    bool configure(Settings settings, Time now);
    const Settings& settings() const;
    // Tells the network of the device's addresses and groups. Call it when the link comes up.
    void announce(Time now);

    // Throws EINVAL past the end, and ENODATA for an empty entry.
    const GidEntry& gid(uint32_t index) const;
    // In the order of their indices, which may have gaps.
    const std::vector<GidEntry>& gids() const;
    // The GID that is this address, and the GID from which to reach that one. Both prefer v2.
    std::optional<uint8_t> find_local(const wire::Gid& address,
                                      std::optional<wire::VlanId> vlan = {}) const;
    std::optional<uint8_t> find_source(const wire::Gid& destination,
                                       std::optional<wire::VlanId> vlan = {}) const;

    // Never waits, so the next hop may still be unknown. Throws as gid does, EINVAL if the two
    // addresses differ in family, ENETUNREACH without a route, and ENOBUFS past kMaxNeighbors.
    Path resolve(const PathRequest& request, Time now);
    // Calls back once: at once if the answer is known, else within about three seconds.
    void when_resolved(const Path& path, Resolved callback);

    // Counted: a group is left with its last leave. Both throw EINVAL for a wrong group.
    void join(const wire::Gid& group, Time now);
    void leave(const wire::Gid& group, Time now);
    // Every unicast and multicast MAC that the port must accept, broadcast aside. Sorted.
    std::vector<wire::Mac> macs() const;
    std::shared_ptr<const ReceiveFilter> filter() const;

    // Takes a frame that is not RoCE, with its VLAN tag in place. Returns whether it was ours.
    bool receive(wire::Bytes frame, Time now);
    void tick(Time now);
    // When tick is next due, or kNever. Any other call may bring it forward.
    Time next_deadline() const;

private:
    struct Parts;
    std::unique_ptr<Parts> parts_;
};

}  // namespace uroce::addressing
