#include "support/rig.hpp"

#include <algorithm>
#include <cstring>

#include "base/error.hpp"
#include "wire/icrc.hpp"

namespace uroce::test {
namespace {

using transport::DeviceTables;

// Clearing new tables costs more than most tests, so nodes pass theirs on.
std::vector<std::unique_ptr<DeviceTables>> spare_tables;

DeviceTables& take_tables() {
    if (spare_tables.empty()) return *new DeviceTables;
    DeviceTables* tables = spare_tables.back().release();
    spare_tables.pop_back();
    tables->congestion_control = true;
    return *tables;
}

wire::Gid gid_of(uint8_t node, wire::NetworkType network) {
    const uint8_t ipv4[] = {192, 0, 2, node};
    if (network == wire::NetworkType::ipv4) return wire::Gid::from_ipv4(ipv4);
    return {{0x20, 0x01, 0x0d, 0xb8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, node}};
}

wire::Mac mac_of(uint8_t node) { return {{2, 0, 0, 0, 0, node}}; }

transport::RaiseEvent record_in(Events& events) {
    return [&events](ibv_event_type event) { events.push_back(event); };
}

// DMA reads across the small gap between two buffers, which the sanitizers would object to.
[[gnu::no_sanitize_address, gnu::no_sanitize_thread]] void read_like_the_kernel(uint8_t* to,
                                                                                const uint8_t* from,
                                                                                size_t size) {
    for (size_t i = 0; i < size; ++i) to[i] = from[i];
}

}  // namespace

size_t LocalMemory::transfer(dma::Direction direction, std::span<const iovec> local,
                             std::span<const iovec> remote) {
    size_t moved = 0;
    auto ours = local.begin();
    for (const iovec& piece : remote) {
        for (size_t at = 0; at < piece.iov_len; at += ours++->iov_len) {
            uint8_t* theirs = static_cast<uint8_t*>(piece.iov_base) + at;
            const auto address = reinterpret_cast<uint64_t>(theirs);
            if (address < hole_.addr + hole_.length && hole_.addr < address + ours->iov_len)
                return moved;
            if (direction == dma::Direction::read) {
                read_like_the_kernel(static_cast<uint8_t*>(ours->iov_base), theirs, ours->iov_len);
            } else {
                std::memcpy(theirs, ours->iov_base, ours->iov_len);
            }
            moved += ours->iov_len;
        }
    }
    return moved;
}

OwnedRing::OwnedRing(uint32_t capacity, uint32_t stride) {
    const abi::RingLayout layout{{}, capacity, stride};
    lines_.resize(layout.size() / sizeof(Line));
    static_cast<abi::Ring&>(*this) = {reinterpret_cast<uint8_t*>(lines_.data()), layout};
}

Region::Region(dma::AddressSpace& space, uint32_t key, size_t size, uint32_t access,
               transport::PdId pd)
    : bytes(size),
      key(key),
      entry(transport::KeyKind::region, pd, {{&space, address()}, address(), size, access, key}) {}

Cq::Cq(uint32_t capacity)
    : ring(capacity, sizeof(abi::Cqe)),
      queue(
          header, {ring}, {capacity, capacity}, [this] { ++notifications; }, record_in(events),
          [](abi::Blame, const std::string&) {}) {}

std::optional<abi::Cqe> Cq::poll() {
    abi::RingHeader& indices = ring.header();
    if (indices.consumed == indices.produced) return std::nullopt;
    const auto entry = wire::load_raw<abi::Cqe>(ring.slot(indices.consumed++));
    if (entry.flags & abi::kCqeInlineScatter)
        std::memcpy(reinterpret_cast<void*>(entry.target.address), entry.payload, entry.byte_len);
    return entry;
}

std::vector<abi::Cqe> Cq::poll_all() {
    std::vector<abi::Cqe> entries;
    while (const auto entry = poll()) entries.push_back(*entry);
    return entries;
}

std::vector<ibv_wc_status> Cq::statuses() {
    std::vector<ibv_wc_status> statuses;
    while (const auto entry = poll()) statuses.push_back(ibv_wc_status(entry->status));
    return statuses;
}

bool ReceiveRing::post(uint64_t wr_id, const Sges& sges) {
    const uint32_t index = header().produced;
    wire::store_raw(slot(index), abi::ReceiveWqe{wr_id, static_cast<uint32_t>(sges.size())});
    std::ranges::copy(sges, reinterpret_cast<ibv_sge*>(slot(index) + sizeof(abi::ReceiveWqe)));
    return publish_needs_doorbell(index + 1);
}

Endpoint::Endpoint(Node& node, uint32_t number, const QpOptions& options)
    : node(node),
      sends(options.send_depth, 256),
      send_cq(options.cq_depth),
      receive_cq(options.cq_depth),
      qp(node.engine.environment(), 0,
         {.number = number,
          .type = options.type,
          .pd = kPd,
          .signal_all = options.signal_all,
          .cookie = options.cookie,
          .send_ring = options.type == IBV_QPT_XRC_RECV ? abi::Ring() : sends,
          .receive_ring = options.srq || options.xrc_domain ? abi::Ring() : receives,
          .srq = options.srq ? &options.srq->queue : nullptr,
          .xrc_domain = options.xrc_domain,
          .send_cq = &send_cq.queue,
          .receive_cq = &receive_cq.queue,
          .raise = record_in(events),
          .explain = [this](abi::Blame blame, std::string text) {
              explanations.push_back({blame, std::move(text)});
          }}) {}

std::vector<transport::Modification> steps_to_connect(ibv_qp_type type, uint32_t peer_qpn,
                                                      const addressing::Path& path,
                                                      const Connection& how) {
    std::vector<transport::Modification> steps;
    transport::Modification change{.attributes = {.path_mtu = how.mtu,
                                                  .qkey = kQkey,
                                                  .rq_psn = how.psn,
                                                  .sq_psn = how.psn,
                                                  .dest_qp_num = peer_qpn,
                                                  .qp_access_flags = how.access,
                                                  .max_rd_atomic = how.reads,
                                                  .max_dest_rd_atomic = how.reads,
                                                  .min_rnr_timer = how.rnr_timer,
                                                  .port_num = 1,
                                                  .timeout = how.timeout,
                                                  .retry_cnt = how.retry_count,
                                                  .rnr_retry = how.rnr_retry},
                                   .path = path};
    const auto step = [&](ibv_qp_state state, uint32_t mask) {
        change.attributes.qp_state = state;
        change.mask = mask | IBV_QP_STATE;
        if (state <= how.state) steps.push_back(change);
    };
    const bool datagram = type == IBV_QPT_UD;
    const bool requests = type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND;
    const bool responds = type == IBV_QPT_RC || type == IBV_QPT_XRC_RECV;
    step(IBV_QPS_INIT,
         IBV_QP_PKEY_INDEX | IBV_QP_PORT | (datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS));
    step(IBV_QPS_RTR,
         (datagram ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
             (responds ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0));
    step(IBV_QPS_RTS,
         IBV_QP_SQ_PSN | (requests || responds ? IBV_QP_TIMEOUT : 0) |
             (requests ? IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC : 0));
    return steps;
}

void Endpoint::connect(const Endpoint& peer, const Connection& how) {
    for (const auto& step :
         steps_to_connect(qp.type(), peer.qp.number, node.path_to(peer.node, how), how))
        modify(step);
}

void Endpoint::modify(const transport::Modification& change) { node.engine.modify(qp, change); }

void Endpoint::move_to(ibv_qp_state state) { modify({{.qp_state = state}, IBV_QP_STATE}); }

void Endpoint::post(const Work& work) {
    abi::SendWqe wqe{.opcode = static_cast<uint8_t>(work.opcode),
                     .flags = work.flags,
                     .immediate = work.immediate,
                     .srq_number = work.srq_number,
                     .rdma = {work.remote.addr, work.remote.lkey, work.swap_or_add, work.compare}};
    if (work.datagram) wqe.datagram = *work.datagram;
    if (work.bind) wqe.bind = *work.bind;
    for (const ibv_sge& sge : work.sges) wqe.length += sge.length;

    const uint32_t index = sends.header().produced;
    uint8_t* end = sends.slot(index) + sizeof wqe;
    if (work.payload != Work::Payload::inlined) {
        wqe.sge_count = work.sges.size();
        end = reinterpret_cast<uint8_t*>(
            std::ranges::copy(work.sges, reinterpret_cast<ibv_sge*>(end)).out);
    }
    if (work.payload != Work::Payload::in_memory) {
        wqe.flags |= abi::kSendInline;
        for (const ibv_sge& sge : work.sges) end = std::ranges::copy(bytes_of(sge), end).out;
    }
    wire::store_raw(sends.slot(index), wqe);
    publish(index + 1);
}

void Endpoint::publish(uint32_t produced) {
    if (sends.publish_needs_doorbell(produced)) node.engine.on_doorbell(qp);
}

void Endpoint::post_receive(uint64_t wr_id, const Sges& sges) {
    if (receives.post(wr_id, sges)) node.engine.on_doorbell(qp);
}

Node::Node(uint8_t number)
    : number(number),
      tables(take_tables()),
      engine(tables, 0, [this](auto spares) { return allocate(spares); }),
      frame_memory_(new uint8_t[buffers * wire::kMaxFrameSize]),
      last_number_(number * 100) {}

size_t Node::allocate(std::span<transport::BuiltFrames::Buffer> spares) {
    const size_t used = engine.frames().size();
    if (used >= buffers) return 0;
    spares[0] = {&frame_memory_[used * wire::kMaxFrameSize]};
    return 1;
}

// The writes go first, so that a read that overlaps them sees the latest that it may.
void Node::make_copies() {
    overlapped_turns += !engine.dma_reads().empty() && !engine.dma_writes().empty();
    engine.dma_writes().run();
    engine.dma_reads().run();
    engine.on_copies_done();
}

Node::~Node() {
    for (Endpoint& endpoint : endpoints_) {
        engine.remove(endpoint.qp);
        tables.qps.erase(endpoint.qp.number);
    }
    for (const Srq& srq : srqs_) tables.srqs.erase(srq.queue.number);
    for (const auto& handle : address_handles_) tables.address_handles.erase(handle.number);
    for (const transport::Key& window : windows_) tables.keys.erase(window.number);
    for (const Region& region : regions_) tables.keys.erase(region.entry.number);
    spare_tables.emplace_back(&tables);
}

Endpoint& Node::add_qp(const QpOptions& options) {
    Endpoint& endpoint = endpoints_.emplace_back(*this, ++last_number_, options);
    tables.qps.insert(endpoint.qp);
    return endpoint;
}

Srq& Node::add_srq() {
    Srq& srq = srqs_.emplace_back();
    srq.queue.number = ++last_number_;
    srq.queue.raise = record_in(srq.events);
    tables.srqs.insert(srq.queue);
    return srq;
}

Region& Node::add_region(size_t size, uint32_t access, transport::PdId pd) {
    Region& region = regions_.emplace_back(memory, ++last_number_ << 8, size, access, pd);
    tables.keys.insert(region.entry);
    return region;
}

uint32_t Node::add_window(transport::KeyKind kind) {
    const uint32_t key = ++last_number_ << 8;
    tables.keys.insert(windows_.emplace_back(kind, kPd, transport::Grant{.key = key}));
    return key;
}

uint32_t Node::add_address_handle(const Node& to, const Connection& how, transport::PdId pd) {
    address_handles_.push_back({++last_number_, pd, path_to(to, how)});
    tables.address_handles.insert(address_handles_.back());
    return last_number_;
}

addressing::Path path_between(uint8_t from, uint8_t to, const Connection& how) {
    const wire::Envelope envelope{.ethernet = {mac_of(to), mac_of(from), how.vlan},
                                  .network = how.network,
                                  .source = gid_of(from, how.network),
                                  .destination = gid_of(to, how.network),
                                  .udp_source_port = 0xc000};
    auto next_hop = std::make_shared<addressing::NextHop>();
    next_hop->target = mac_of(to).to_integer() | addressing::NextHop::kPort;
    return {envelope, wire::HeaderTemplate(envelope), next_hop};
}

std::vector<Frame> Node::turn(Time now, const std::vector<Frame>& arrivals) {
    engine.set_time(now);
    if (overlaps_copies) engine.transmit(budget);
    for (const Frame& frame : arrivals) {
        const wire::Packet packet = parse_valid(frame);
        if (!engine.can_receive()) make_copies();
        if (transport::Qp* qp = tables.qps.find(value(packet.headers.destination_qp)))
            engine.receive(*qp, packet, 0);
    }
    make_copies();
    if (!overlaps_copies) {
        engine.transmit(budget);
        make_copies();
    }

    std::vector<Frame> sent;
    for (const transport::BuiltFrames::Frame& frame : engine.frames().frames()) {
        if (frame.withdrawn) continue;
        frame.outgoing.append_icrc();
        sent.emplace_back(frame.outgoing.frame.begin(), frame.outgoing.frame.end());
    }
    engine.frames().clear();
    engine.frames().take_spares();
    return sent;
}

Node& Network::add_node() {
    in_flight_.emplace_back();
    return nodes_.emplace_back(nodes_.size() + 1);
}

void Network::inject(Frame frame, Duration delay) {
    const size_t node = frame[sizeof(wire::Mac) - 1];
    in_flight_.at(node - 1).emplace(now + delay, std::move(frame));
}

bool Network::step(Time limit) {
    for (Node& node : nodes_) {
        std::vector<Frame> arrivals;
        auto& queue = in_flight_[node.number - 1];
        while (!queue.empty() && queue.begin()->first <= now)
            arrivals.push_back(std::move(queue.extract(queue.begin()).mapped()));
        for (Frame& frame : node.turn(now, arrivals)) {
            wire::Packet packet;
            wire::parse(frame, packet);
            for (const Duration delay : link ? link(frame, packet) : std::vector{kLatency})
                inject(frame, delay);
        }
        if (workers_sleep && !node.engine.has_ready()) node.engine.request_doorbells();
    }

    Time next = kNever;
    for (const Node& node : nodes_) {
        const auto& queue = in_flight_[node.number - 1];
        next = std::min({next, node.engine.has_ready() ? now + 1us : node.engine.next_deadline(),
                         queue.empty() ? kNever : queue.begin()->first});
    }
    if (std::min(next, limit) != kNever) now = std::max(now, std::min(next, limit));
    return next < limit;
}

void Network::run_for(Duration span) {
    const Time end = now + span;
    while (step(end)) {
    }
}

wire::Packet parse_valid(const Frame& frame) {
    wire::Packet packet;
    if (wire::parse(frame, packet) != wire::Parsed::roce || !wire::icrc_is_valid(packet))
        fail(EINVAL, "a frame of {} bytes is not valid RoCE", frame.size());
    return packet;
}

Frame build_frame(const wire::Envelope& envelope, const wire::Headers& headers,
                  wire::Bytes payload) {
    Frame frame(wire::kMaxFrameSize);
    const wire::OutgoingFrame outgoing =
        wire::HeaderTemplate(envelope).build(frame, headers, payload.size());
    std::ranges::copy(payload, outgoing.payload.begin());
    outgoing.append_icrc();
    frame.resize(outgoing.frame.size());
    return frame;
}

void connect(Endpoint& a, Endpoint& b, const Connection& how) {
    a.connect(b, how);
    b.connect(a, how);
}

}  // namespace uroce::test
