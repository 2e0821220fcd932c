// Says why something failed on a QP, in one line with the values. Nothing here runs until then.
#pragma once

#include "transport/qp_context.hpp"
#include "transport/receive_cursor.hpp"
#include "transport/send_queue.hpp"

namespace uroce::transport {

// What a responder makes of a request packet.
enum class Verdict : uint8_t {
    accepted,
    no_receive,
    out_of_order,
    wrong_size,    // of the payload, for the opcode and the MTU
    wrong_length,  // of the payload, for the length in the RETH
    unknown_srq,
    unsupported,
    not_enabled,  // in qp_access_flags
    misaligned,
    no_single_store,
    too_many_reads,
    access_denied,
    immediate_denied,  // as access_denied, with a receive to report it
    cannot_invalidate,
    receive_too_short,
    receive_unreachable,
};

// A request's use of a remote key.
struct RemoteAccess {
    wire::Kind kind = wire::Kind::unknown;
    uint32_t rkey = 0;
    uint64_t address = 0;
    uint32_t length = 0;
};

// Whatever ends a QP or a work request is always told. What a peer can repeat at will is
// rate-limited, before any formatting.
namespace explain {

#define UROCE_COLD [[gnu::cold, gnu::noinline]]

// The QP as a whole.
UROCE_COLD void dropped(QpContext& qp, Counter reason, const wire::Packet& packet);
UROCE_COLD void cq_overrun(QpContext& qp);
UROCE_COLD void corrupt_send_queue(QpContext& qp);
UROCE_COLD void failing_over(QpContext& qp);
UROCE_COLD void bad_migration(QpContext& qp, const wire::Packet& packet);

// The requester.
UROCE_COLD void bad_request(QpContext& qp, const Request& request, ibv_wc_status status);
UROCE_COLD void bad_datagram(QpContext& qp, const Request& request, ibv_wc_status status);
UROCE_COLD void foreign_address_handle(QpContext& qp, const Request& request);
UROCE_COLD void bad_local_operation(QpContext& qp, const Request& request);
UROCE_COLD void bad_buffer(QpContext& qp, const Request& request, ScatterList list);
UROCE_COLD void unmapped_buffer(QpContext& qp, const Request& request);
UROCE_COLD void bad_response(QpContext& qp, const Request& request, const wire::Packet& response);
UROCE_COLD void nak_received(QpContext& qp, const Request& request, wire::Syndrome nak);
UROCE_COLD void resending(QpContext& qp, Counter reason, wire::Psn from);
UROCE_COLD void retries_exceeded(QpContext& qp, const Request& request);
UROCE_COLD void rnr_retries_exceeded(QpContext& qp, const Request& request);

// The responder.
UROCE_COLD void out_of_sequence(QpContext& qp, const wire::Packet& packet, wire::Psn expected);
UROCE_COLD void not_executed(QpContext& qp, Verdict verdict, const wire::Packet& packet,
                             const RemoteAccess& message, const ReceiveCursor& receives);
UROCE_COLD void revoked_read(QpContext& qp, const RemoteAccess& read, PdId pd);
UROCE_COLD void unmapped_target(QpContext& qp, wire::Psn psn, bool in_receive);

// Either half.
UROCE_COLD void memory_has_ended(QpContext& qp);

#undef UROCE_COLD

}  // namespace explain
}  // namespace uroce::transport
