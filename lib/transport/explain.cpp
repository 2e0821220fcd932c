#include "transport/explain.hpp"

#include <fmt/core.h>

#include <array>
#include <utility>

#include "base/best_effort.hpp"
#include "transport/qp_transitions.hpp"

namespace uroce::transport::explain {
namespace {

using abi::Blame;
using std::string;
using wire::Kind;

// A macro, so that the arguments too are built under the guard.
#define TELL(qp, blame, ...) tell(qp, blame, [&] { return fmt::format(__VA_ARGS__); })

template <class MakeText>
void tell(QpContext& qp, Blame blame, const MakeText& text) {
    if (!qp.setup.explain) return;
    best_effort(
        [&] { qp.setup.explain(blame, fmt::format("QP {}: {}", qp.setup.number, text())); });
}

// Each cause once a second for a QP, so that the rest of a long message can't bury its first error.
bool may_repeat(QpContext& qp, size_t cause, bool routine) {
    Environment& env = qp.env;
    if (env.now >= qp.explained_until) {
        qp.explained.reset();
        qp.explained_until = env.now + std::chrono::seconds(1);
    }
    RateLimit& limit = routine ? env.recovery_explanations : env.drop_explanations;
    if (qp.explained[cause] || !limit.admit(env.now)) return false;
    qp.explained[cause] = true;
    return true;
}

bool may_repeat(QpContext& qp, Counter cause, bool routine) {
    return may_repeat(qp, static_cast<size_t>(cause), routine);
}

bool may_repeat(QpContext& qp, Verdict cause, bool routine) {
    static_assert(std::to_underlying(Verdict::receive_unreachable) < 32);
    return may_repeat(qp, kCounterNames.size() + static_cast<size_t>(cause), routine);
}

const char* name_of(Kind kind) { return wire::describe(kind).name; }

const char* name_of(wire::Service service) {
    switch (service) {
    case wire::Service::rc: return "RC";
    case wire::Service::uc: return "UC";
    case wire::Service::ud: return "UD";
    default: return "XRC";
    }
}

string place(const wire::Gid& address, const wire::Envelope& envelope) {
    const wire::VlanId vlan = envelope.ethernet.vlan;
    return address.to_string() + (vlan.tagged() ? fmt::format(" on VLAN {}", vlan.value()) : "") +
           (envelope.network == wire::NetworkType::grh ? " by RoCE v1" : "");
}

string peer(const QpContext& qp) {
    return fmt::format("QP {} at {}", qp.attributes.dest_qp_num,
                       place(qp.path.envelope.destination, qp.path.envelope));
}

string describe(const wire::Packet& packet) {
    const wire::Headers& headers = packet.headers;
    return fmt::format("{} (opcode {:#04x}, PSN {}) from {}",
                       name_of(wire::describe(headers.opcode).kind),
                       static_cast<unsigned>(headers.opcode), headers.psn.value(),
                       place(packet.envelope.source, packet.envelope));
}

string describe(const RemoteAccess& access) {
    return fmt::format("{} of {} bytes at {:#x}", name_of(access.kind), access.length,
                       access.address);
}

string describe(const Request& request) {
    const abi::SendWqe& wqe = request.wqe;
    const Kind kind = request.opcode->kind;
    if (kind == Kind::send) return fmt::format("SEND of {} bytes", wqe.length);
    return fmt::format("{} with R_Key {:#x}", describe({kind, 0, wqe.rdma.address, wqe.length}),
                       wqe.rdma.rkey);
}

string denial(const QpContext& qp, const Accessor& who, const RemoteAccess& access,
              uint32_t right) {
    return fmt::format(
        "{} {}", describe(access),
        qp.env.tables.keys.why_denied(who, access.rkey, access.address, access.length, right));
}

// The first SGE that is at fault, or else how much they all hold.
string fault_in(const QpContext& qp, const Accessor& who, ScatterList list, uint32_t right) {
    const KeyTable& keys = qp.env.tables.keys;
    for (uint32_t i = 0; i < list.count; ++i) {
        const ibv_sge sge = list[i];
        if (sge.length > 0 && !keys.translate(who, sge.lkey, sge.addr, sge.length, right))
            return fmt::format("SGE {} of {} bytes at {:#x} {}", i, sge.length, sge.addr,
                               keys.why_denied(who, sge.lkey, sge.addr, sge.length, right));
    }
    return fmt::format("its SGEs hold {} bytes", list.size());
}

string why_dropped(const QpContext& qp, Counter reason, const wire::Packet& packet) {
    const wire::Envelope& path = qp.path.envelope;
    switch (reason) {
    case Counter::rx_drop_wrong_service:
        return fmt::format("this {} QP takes no such opcode", name_of(qp.service));
    case Counter::rx_drop_qp_not_ready:
        return fmt::format("the QP is in state {}", transport::name_of(qp.state()));
    case Counter::rx_drop_pkey:
        return fmt::format("its P_Key is {:#x}, not {:#x}", packet.headers.pkey,
                           wire::kDefaultPkey);
    case Counter::rx_drop_qkey:
        return fmt::format("its Q_Key is {:#x}, and the QP's is {:#x}", packet.headers.qkey,
                           qp.attributes.qkey);
    case Counter::rx_drop_wrong_path:
        return fmt::format("it went to {}, and the QP's path is from {} to {}",
                           packet.envelope.destination.to_string(), place(path.destination, path),
                           path.source.to_string());
    case Counter::duplicate_request: return "it repeats no READ or atomic that is remembered";
    default: return "no request awaits that PSN";
    }
}

string why_not_executed(const QpContext& qp, Verdict verdict, const wire::Packet& packet,
                        const RemoteAccess& message, const ReceiveCursor& receives) {
    const wire::Headers& headers = packet.headers;
    const wire::OpcodeInfo& info = wire::describe(headers.opcode);
    RemoteAccess access = message;
    if (info.has(wire::kFirst))
        access = {info.kind, headers.rkey, headers.address,
                  info.kind == Kind::atomic ? uint32_t{sizeof(uint64_t)} : headers.length};
    const ReceiveRequest& receive = receives.request();
    const uint32_t right = abi::remote_access_for(info.kind, headers.feth);

    switch (verdict) {
    case Verdict::no_receive: return "no receive is posted";
    case Verdict::out_of_order:
        if (message.kind == Kind::unknown) return "it continues a message that has not begun";
        return fmt::format("a {} is still unfinished", name_of(message.kind));
    case Verdict::wrong_size:
        if (info.has(wire::kReth) && headers.length > wire::kMaxMessage)
            return fmt::format("its length of {} bytes is above {}", headers.length,
                               wire::kMaxMessage);
        return fmt::format("it carries {} bytes, and the path MTU is {}", packet.payload.size(),
                           qp.mtu().bytes());
    case Verdict::wrong_length:
        if (info.kind == Kind::atomic_write)
            return fmt::format("its length is {} and it carries {} bytes, but both must be 8",
                               headers.length, packet.payload.size());
        return fmt::format("its {} bytes do not add up to a {}", packet.payload.size(),
                           describe(access));
    case Verdict::unknown_srq:
        return fmt::format("the QP's XRC domain has no SRQ {}", headers.srq_number);
    case Verdict::not_enabled:
        return fmt::format("qp_access_flags lacks {}",
                           name_of_access(right & ~qp.attributes.qp_access_flags));
    case Verdict::misaligned:
        return fmt::format(
            "{} {:#x} is not 8-byte aligned",
            headers.address % sizeof(uint64_t) ? "address" : "the memory behind IOVA",
            headers.address);
    case Verdict::no_single_store:
        return "the daemon may reach that memory only through /proc/self/mem, where the kernel "
               "can store a word twice";
    case Verdict::too_many_reads:
        return fmt::format(
            "more READs and atomics are outstanding than max_dest_rd_atomic, which is {}",
            qp.attributes.max_dest_rd_atomic);
    case Verdict::access_denied: return denial(qp, receives.accessor(), access, right);
    case Verdict::cannot_invalidate:
        return "its invalidation " +
               qp.env.tables.keys.why_not_invalidated(receives.accessor(), headers.rkey);
    case Verdict::receive_too_short:
        return fmt::format(
            "it needs {}{} bytes{}, and receive {:#x} holds {}",
            info.has(wire::kLast) ? "" : "more than ",
            info.has(wire::kDeth) ? wire::kGrhSize + packet.payload.size() : receives.filled(),
            info.has(wire::kDeth) ? " with its 40-byte header" : "", receive.wqe.wr_id,
            receive.sge_list().size());
    case Verdict::receive_unreachable:
        return fmt::format(
            "in receive {:#x}, {}", receive.wqe.wr_id,
            fault_in(qp, receives.owner(), receive.sge_list(), IBV_ACCESS_LOCAL_WRITE));
    default:
        if (info.kind == Kind::flush)
            return fmt::format("its FETH {:#x} has no known placement type and selectivity level",
                               headers.feth);
        return "the device does not support it";
    }
}

}  // namespace

void dropped(QpContext& qp, Counter reason, const wire::Packet& packet) {
    const bool routine =
        reason == Counter::rx_drop_stale_response || reason == Counter::duplicate_request;
    if (may_repeat(qp, reason, routine))
        TELL(qp, Blame::elsewhere, "dropped {}: {}", describe(packet),
             why_dropped(qp, reason, packet));
}

void cq_overrun(QpContext& qp) {
    TELL(qp, Blame::program, "its CQ has overrun: completions came faster than they were polled");
}

void corrupt_send_queue(QpContext& qp) {
    TELL(qp, Blame::program, "the index of its send queue has been overwritten");
}

void failing_over(QpContext& qp) {
    TELL(qp, Blame::elsewhere, "{} does not answer: migrating to the alternate path", peer(qp));
}

void bad_migration(QpContext& qp, const wire::Packet& packet) {
    const wire::Envelope& alternate = qp.alternate_path.envelope;
    TELL(qp, Blame::elsewhere, "{} asks to migrate, but the alternate path leads to {}",
         describe(packet), place(alternate.destination, alternate));
}

void bad_request(QpContext& qp, const Request& request, ibv_wc_status status) {
    const abi::SendWqe& wqe = request.wqe;
    if (status == IBV_WC_LOC_LEN_ERR && request.opcode->kind == Kind::atomic)
        return TELL(qp, Blame::program, "an atomic needs 8 bytes for its result, not {}",
                    wqe.length);
    if (status == IBV_WC_LOC_LEN_ERR && request.opcode->kind == Kind::atomic_write)
        return TELL(qp, Blame::program, "an ATOMIC WRITE has 8 bytes, not {}", wqe.length);
    if (status == IBV_WC_LOC_LEN_ERR)
        return TELL(qp, Blame::program, "a message of {} bytes is above the limit of {}",
                    wqe.length, wire::kMaxMessage);
    if (!request.opcode->is_offered_by(qp.service))
        return TELL(qp, Blame::program, "{} QPs do not offer ibv_wr_opcode {}", name_of(qp.service),
                    wqe.opcode);
    TELL(qp, Blame::program, "{} with {} SGEs does not fit its send queue slot", describe(request),
         wqe.sge_count);
}

void bad_datagram(QpContext& qp, const Request& request, ibv_wc_status status) {
    if (status == IBV_WC_LOC_LEN_ERR)
        return TELL(qp, Blame::program, "UD {} is above the port's active MTU of {}",
                    describe(request), qp.env.tables.active_mtu.load().bytes());
    TELL(qp, Blame::program,
         "UD {} has address handle {}, which is destroyed or of another device or process",
         describe(request), request.wqe.datagram.ah_key);
}

void foreign_address_handle(QpContext& qp, const Request& request) {
    if (!std::exchange(qp.foreign_handle_explained, true))
        TELL(qp, Blame::program, "UD {} has address handle {}, which belongs to another PD",
             describe(request), request.wqe.datagram.ah_key);
}

void bad_local_operation(QpContext& qp, const Request& request) {
    const abi::SendWqe& wqe = request.wqe;
    const KeyTable& keys = qp.env.tables.keys;
    if (wqe.opcode != IBV_WR_BIND_MW)
        return TELL(qp, Blame::program, "local invalidate {}",
                    keys.why_not_invalidated(qp.accessor(), wqe.immediate));
    if (binds_type_2_to_nothing(wqe))
        return TELL(qp, Blame::program, "a type 2 window cannot be bound to 0 bytes");
    TELL(qp, Blame::program, "bind of {} bytes at {:#x} {}", wqe.bind.length, wqe.bind.address,
         keys.why_not_bound(qp.accessor(), wqe.bind));
}

void bad_buffer(QpContext& qp, const Request& request, ScatterList list) {
    const uint32_t right = request.opcode->scatters ? IBV_ACCESS_LOCAL_WRITE : 0;
    TELL(qp, Blame::program, "{}: {}", describe(request), fault_in(qp, qp.accessor(), list, right));
}

void unmapped_buffer(QpContext& qp, const Request& request) {
    TELL(qp, Blame::program, "{}: its local memory was unmapped or protected while registered",
         describe(request));
}

void bad_response(QpContext& qp, const Request& request, const wire::Packet& response) {
    TELL(qp, Blame::elsewhere, "{} with {} bytes does not answer {} at path MTU {}",
         describe(response), response.payload.size(), describe(request), qp.mtu().bytes());
}

void nak_received(QpContext& qp, const Request& request, wire::Syndrome nak) {
    Blame blame = Blame::program;
    const char* meaning = "";
    if (nak == wire::Syndrome::remote_access_error) {
        meaning = "remote access error: the key, range or rights are wrong there";
    } else if (nak == wire::Syndrome::invalid_request &&
               wire::is_on_one_word(request.opcode->kind) &&
               request.wqe.rdma.address % sizeof(uint64_t) != 0) {
        meaning = "invalid request: the address is not 8-byte aligned";
    } else if (nak == wire::Syndrome::invalid_request) {
        meaning = request.opcode->kind == Kind::send
                      ? "invalid request: its receive is too short, or its path MTU differs"
                      : "invalid request: see its qp_access_flags, max_dest_rd_atomic and path MTU";
    } else {
        blame = Blame::elsewhere;
        meaning = nak == wire::Syndrome::remote_operational_error
                      ? "remote operational error: it could not use its own memory"
                      : "a reserved code";
    }
    TELL(qp, blame, "{} refused {} with NAK {:#x}, {}", peer(qp), describe(request),
         static_cast<unsigned>(nak), meaning);
}

void resending(QpContext& qp, Counter reason, wire::Psn from) {
    if (!may_repeat(qp, reason, true)) return;
    const char* cause = "did not answer in time";
    if (reason == Counter::packet_seq_err) cause = "missed a frame (sequence NAK)";
    if (reason == Counter::implied_nak_seq_err) cause = "sent a response that was lost";
    if (reason == Counter::rcvd_rnr_err) cause = "has no receive posted (RNR NAK)";
    TELL(qp, Blame::elsewhere, "resending from PSN {}: {} {}", from.value(), peer(qp), cause);
}

void retries_exceeded(QpContext& qp, const Request& request) {
    const bool has_mac = qp.path.next_hop->target.load(std::memory_order_relaxed) != 0;
    TELL(qp, Blame::elsewhere, "retries exceeded: {} frames to {} got no answer{} ({} to QP {}){}",
         qp.attributes.retry_cnt + 1, place(qp.path.envelope.destination, qp.path.envelope),
         has_mac ? "" : ", and its MAC is unknown or the source GID is gone", describe(request),
         qp.attributes.dest_qp_num,
         request.opcode->kind == Kind::flush
             ? "; if the peer is Soft-RoCE, see soft_roce_flush_icrc"
             : "");
}

void rnr_retries_exceeded(QpContext& qp, const Request& request) {
    TELL(qp, Blame::elsewhere,
         "RNR retries exceeded: {} had no receive posted for {}, and rnr_retry is {}", peer(qp),
         describe(request), qp.attributes.rnr_retry);
}

void out_of_sequence(QpContext& qp, const wire::Packet& packet, wire::Psn expected) {
    if (may_repeat(qp, Counter::out_of_sequence, true))
        TELL(qp, Blame::elsewhere, "{} is out of sequence: PSN {} was expected", describe(packet),
             expected.value());
}

void not_executed(QpContext& qp, Verdict verdict, const wire::Packet& packet,
                  const RemoteAccess& message, const ReceiveCursor& receives) {
    const bool own_fault =
        verdict == Verdict::receive_unreachable ||
        (verdict == Verdict::receive_too_short && qp.service != wire::Service::ud);
    const bool completes = own_fault || verdict == Verdict::receive_too_short;
    const bool is_final = qp.is_reliable() ? verdict != Verdict::no_receive : completes;
    if (!is_final && !may_repeat(qp, verdict, qp.is_reliable())) return;
    TELL(qp, own_fault ? Blame::program : Blame::elsewhere, "{} {}: {}",
         qp.is_reliable() || completes ? "refused" : "dropped", describe(packet),
         why_not_executed(qp, verdict, packet, message, receives));
}

void revoked_read(QpContext& qp, const RemoteAccess& read, PdId pd) {
    TELL(qp, Blame::elsewhere, "stopped answering {}: {}", peer(qp),
         denial(qp, {pd, qp.setup.number}, read, IBV_ACCESS_REMOTE_READ));
}

void unmapped_target(QpContext& qp, wire::Psn psn, bool in_receive) {
    TELL(qp, Blame::program,
         "refused PSN {}: the memory of its {} was unmapped or protected while registered",
         psn.value(), in_receive ? "receive" : "R_Key");
}

void memory_has_ended(QpContext& qp) {
    TELL(qp, Blame::elsewhere, "stopped, because the process that registered its memory has ended");
}

#undef TELL

}  // namespace uroce::transport::explain
