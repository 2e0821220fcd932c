// A QP's part in ECN: marks its frames as capable, and answers marked ones with CNPs.
#pragma once

#include "transport/qp_context.hpp"

namespace uroce::transport {

// The path with ECT(0) set, if the device controls congestion and the path is RoCE v2.
addressing::Path with_ecn(addressing::Path path, const DeviceTables& tables);

// For a packet that arrived with the congestion mark.
[[gnu::cold]] void notify_of_congestion(QpContext& qp, const wire::Packet& packet);
[[gnu::cold]] void react_to_cnp(QpContext& qp);

}  // namespace uroce::transport
