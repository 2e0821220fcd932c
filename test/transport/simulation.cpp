// Each operation has memory of its own, which is checked and then wiped when it completes. So
// whatever is done twice, late or in the wrong place leaves bytes behind. Order shows in a ledger
// word that atomics, WRITEs, ATOMIC WRITEs and READs share, and in requests that send on what an
// earlier READ brings. The programs post and poll through the verbs library's ring code.
//
// The network may lose so much that a requester gives up. Then the responder must have executed
// exactly the packets before its expected PSN, and memory must show those and nothing more.
#include "transport/simulation.hpp"

#include <algorithm>
#include <climits>
#include <cstring>
#include <random>

#include "base/error.hpp"
#include "transport/program.hpp"
#include "wire/ecn.hpp"

namespace uroce::test {
namespace {

#define EXPECT(condition) ((condition) ? void() : fail(EINVAL, "line {}: {}", __LINE__, #condition))

class Dice {
public:
    explicit Dice(uint64_t seed) : random_(seed) {}

    uint64_t word() { return random_(); }
    uint32_t below(uint32_t end) { return random_() % end; }
    bool percent(unsigned chance) { return below(100) < chance; }
    template <class T>
    T pick(std::initializer_list<T> choices) {
        return choices.begin()[below(choices.size())];
    }
    Frame bytes(size_t size) {
        Frame data(size + sizeof(uint64_t));
        uint64_t value = word();
        for (size_t at = 0; at < size; at += sizeof value)
            wire::store_raw(&data[at], value += 0x9e3779b97f4a7c15);
        data.resize(size);
        return data;
    }

private:
    std::mt19937_64 random_;
};

void store(const Sges& sges, wire::Bytes data) {
    for (const ibv_sge& sge : sges) {
        std::ranges::copy(data.first(sge.length), bytes_of(sge).begin());
        data = data.subspan(sge.length);
    }
}

bool starts_with(const Sges& sges, wire::Bytes data) {
    for (const ibv_sge& sge : sges) {
        const size_t size = std::min<size_t>(sge.length, data.size());
        if (size > 0 && std::memcmp(bytes_of(sge).data(), data.data(), size) != 0) return false;
        data = data.subspan(size);
    }
    return data.empty();
}

void wipe(const Sges& sges, size_t size) {
    for (const ibv_sge& sge : sges) {
        const size_t piece = std::min<size_t>(sge.length, size);
        std::fill_n(bytes_of(sge).data(), piece, 0);
        size -= piece;
    }
}

// How many of the first bytes are those of `data`.
size_t common_prefix(const Sges& sges, wire::Bytes data) {
    Frame held;
    for (const ibv_sge& sge : sges) std::ranges::copy(bytes_of(sge), std::back_inserter(held));
    return std::ranges::mismatch(data, held).in1 - data.begin();
}

bool is_wiped(const Frame& bytes) {
    return bytes[0] == 0 && std::memcmp(bytes.data(), &bytes[1], bytes.size() - 1) == 0;
}

struct Operation {
    Work work;
    ibv_wc_opcode completion{};
    Frame data;  // what it moves, or what an atomic returns
    bool on_ledger = false;
    uint64_t ledger_after = 0;
    bool succeeded = false;
    // A READ lends its buffer to a later request, which then checks and wipes it.
    bool lends = false;
    bool borrows = false;
    bool is_filled_late = false;  // just before its batch is published

    bool is_send() const { return completion == IBV_WC_SEND; }
    bool has_immediate() const {
        return work.opcode == IBV_WR_SEND_WITH_IMM || work.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    }
    bool brings_bytes() const {
        return completion == IBV_WC_RDMA_READ || completion == IBV_WC_FETCH_ADD ||
               completion == IBV_WC_COMP_SWAP;
    }
    // Such a request has no SGEs, and only an ibv_wr_* function posts it.
    bool is_placement() const {
        return completion == IBV_WC_ATOMIC_WRITE || completion == abi::kWcFlush;
    }
    size_t length() const { return is_placement() ? work.remote.length : data.size(); }
    bool takes_receive() const { return is_send() || has_immediate(); }
    bool writes_own_target() const { return completion == IBV_WC_RDMA_WRITE && !on_ledger; }
};

// One node's memory and receives.
struct Side {
    Node& node;
    Srq* srq = nullptr;
    std::optional<Receives> shared_receives;
    std::vector<Region*> regions;
    std::vector<Sges> receives;  // by wr_id
};

// One direction of one connection.
struct Flow {
    Side& from;
    Side& to;
    Program& sending;
    Program& receiving;
    Region& ledger;
    Endpoint& sender = sending.endpoint;
    Endpoint& receiver = receiving.endpoint;
    uint64_t ledger_value = 0;
    bool ledger_being_read = false;
    std::vector<Operation> operations;
    std::deque<uint64_t> unposted_receives;
    size_t receives_held = 0;  // posted and not yet polled
    size_t posted = 0;
    size_t completed = 0;
    size_t received = 0;
    bool gave_up = false;
    bool receives_flushed = false;
    // Requests and answers that the network has lost: in all, up to the start of this step, and up
    // to the start of the last step in which a request succeeded.
    unsigned losses = 0;
    unsigned losses_before_step = 0;
    unsigned losses_before_success = 0;
    unsigned outage_frames_left = 0;
    bool outage_takes_requests = false;  // as well as answers
    unsigned answers_lost_in_a_row = 0;
    unsigned most_answers_lost_in_a_row = 0;

    bool is_done() const { return completed == operations.size(); }
};

class Simulation {
public:
    explicit Simulation(uint64_t seed);
    void run(Coverage& coverage);

private:
    void plan(Flow& flow);
    void plan_transfer(Flow& flow, Operation& operation);
    Operation* pick_lender(Flow& flow, const Operation& borrower);
    void plan_on_ledger(Flow& flow, Operation& operation);
    void plan_flush(Flow& flow, Operation& operation);
    uint32_t pick_size();
    ibv_sge allocate(Side& side, uint32_t size);
    Sges scatter(Side& side, uint32_t size);
    std::vector<Duration> carry(Frame& frame, const wire::Packet& packet);
    bool loses(const wire::Packet& packet);

    void post(Flow& flow);
    void check_send(Flow& flow, const abi::Cqe& entry) const;
    void check_success(Flow& flow, bool has_completion) const;
    static void check_receive(Flow& flow, const abi::Cqe& entry);
    void check_completions();
    void check_end(Flow& flow, Coverage& coverage) const;
    void check_failed(Flow& flow, const Operation& operation, uint32_t packets_executed) const;

    Dice dice_;
    Network network_;
    Side a_{network_.add_node()};
    Side b_{network_.add_node()};
    Host host_;
    std::deque<Program> programs_;
    std::deque<Flow> flows_;
    uint32_t mtu_ = 0;
    wire::Psn first_psn_;
    bool signal_all_ = dice_.percent(20);
    bool shared_receives_ = false;
    unsigned large_left_ = dice_.percent(3) ? 2 : 0;
    unsigned loss_ = dice_.pick({0, 1, 5, 20});
    unsigned duplication_ = dice_.pick({0, 1, 20});
    unsigned reordering_ = dice_.pick({0, 1, 20});
    unsigned marking_ = dice_.pick({0, 0, 0, 10});
    unsigned eagerness_ = dice_.pick({5, 50, 100});  // to post receives
    unsigned outages_ = dice_.pick({0, 0, 0, 3});    // each loses a run of frames
};

Simulation::Simulation(uint64_t seed) : dice_(seed) {
    const Connection how{
        .mtu = ibv_mtu(1 + dice_.below(5)),
        .psn = dice_.percent(50) ? wire::kMask24 - dice_.below(200) : dice_.below(wire::kMask24),
        .timeout = dice_.pick<uint8_t>({8, 14}),
        .rnr_timer = dice_.pick<uint8_t>({8, 12, 20}),
        .reads = dice_.pick<uint8_t>({1, 2, 3, 16}),
        .vlan = wire::VlanId(dice_.pick({0, 100})),
        .network = wire::NetworkType(dice_.below(3))};
    mtu_ = wire::Mtu(how.mtu).bytes();
    first_psn_ = wire::Psn(how.psn);
    const unsigned pairs = dice_.pick({1, 1, 2});
    const bool with_srq = dice_.percent(30);
    shared_receives_ = with_srq && pairs > 1;
    for (Side* side : {&a_, &b_}) {
        side->srq = with_srq ? &side->node.add_srq() : nullptr;
        if (with_srq) side->shared_receives.emplace(host_, side->srq->ring, Receives::Kind::shared);
        // Only large messages in long turns are shipped, so the two must meet often enough.
        const bool bulk = large_left_ > 0 && dice_.percent(60);
        side->node.buffers = bulk ? 128 : dice_.pick<size_t>({2, 16, 128});
        side->node.budget = bulk ? 64 : dice_.pick<size_t>({1, 7, 64});
        side->node.overlaps_copies = dice_.percent(70);
    }
    for (unsigned pair = 0; pair < pairs; ++pair) {
        QpOptions options{.send_depth = dice_.pick({1U, 4U, 64U}), .cq_depth = 64};
        options.signal_all = signal_all_;
        options.srq = a_.srq;
        Program& a = programs_.emplace_back(host_, a_.node, options);
        options.srq = b_.srq;
        Program& b = programs_.emplace_back(host_, b_.node, options);
        connect(a.endpoint, b.endpoint, how);
        plan(flows_.emplace_back(Flow{a_, b_, a, b, b_.node.add_region(sizeof(uint64_t))}));
        plan(flows_.emplace_back(Flow{b_, a_, b, a, a_.node.add_region(sizeof(uint64_t))}));
    }
    network_.link = std::bind_front(&Simulation::carry, this);
}

void Simulation::plan(Flow& flow) {
    flow.operations.resize(dice_.below(30));
    size_t unsignalled = 0;
    for (Operation& operation : flow.operations) {
        // A full queue of unsignalled requests would never come free.
        const bool signalled = dice_.percent(50) || &operation == &flow.operations.back() ||
                               unsignalled + 1 == flow.sender.sends.capacity();
        unsignalled = signalled ? 0 : unsignalled + 1;
        operation.work.flags = signalled ? abi::kSendSignaled : 0;
        if (dice_.percent(10)) operation.work.flags |= abi::kSendFence;
        if (dice_.percent(30)) {
            plan_on_ledger(flow, operation);
        } else if (dice_.percent(12)) {
            plan_flush(flow, operation);
        } else {
            plan_transfer(flow, operation);
        }
        operation.ledger_after = flow.ledger_value;
    }
}

void Simulation::plan_transfer(Flow& flow, Operation& operation) {
    Work& work = operation.work;
    work.opcode = dice_.pick({IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE,
                              IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ, IBV_WR_RDMA_READ});
    const bool read = work.opcode == IBV_WR_RDMA_READ;
    const bool send = work.opcode == IBV_WR_SEND || work.opcode == IBV_WR_SEND_WITH_IMM;
    operation.completion = send ? IBV_WC_SEND : read ? IBV_WC_RDMA_READ : IBV_WC_RDMA_WRITE;

    // Any receive of a shared queue may get any message.
    const uint32_t shared_size = 3 * mtu_;
    Operation* lender = read ? nullptr : pick_lender(flow, operation);
    if (lender && lender->data.size() <= shared_size) {
        lender->lends = operation.borrows = true;
        operation.data = lender->data;
        work.sges = lender->work.sges;
        // Any fence in between will do.
        const auto is_fenced = [](const Operation& each) {
            return each.work.flags & abi::kSendFence;
        };
        if (std::none_of(lender + 1, &operation, is_fenced)) work.flags |= abi::kSendFence;
    } else {
        operation.data = dice_.bytes(send && shared_receives_ ? std::min(pick_size(), shared_size)
                                                              : pick_size());
        work.sges = scatter(flow.from, operation.data.size());
        if (!read && operation.data.size() <= Endpoint::kMostInline && dice_.percent(30))
            work.payload = Work::Payload::inlined;
    }
    const uint32_t size = operation.data.size();
    work.immediate = dice_.word();
    if (!send) work.remote = allocate(flow.to, size);
    if (read) store({work.remote}, operation.data);
    operation.is_filled_late =
        !read && !operation.borrows && work.payload != Work::Payload::inlined;
    if (work.payload == Work::Payload::inlined) store(work.sges, operation.data);

    if (!operation.takes_receive()) return;
    const uint32_t room = (send ? size : 0) + dice_.pick({0, 0, 100});
    flow.unposted_receives.push_back(flow.to.receives.size());
    flow.to.receives.push_back(scatter(flow.to, shared_receives_ ? shared_size : room));
}

// One of the last few requests, if that brings bytes back.
Operation* Simulation::pick_lender(Flow& flow, const Operation& borrower) {
    const size_t position = &borrower - flow.operations.data();
    const size_t distance = 1 + dice_.below(4);
    if (distance > position) return nullptr;
    Operation& earlier = flow.operations[position - distance];
    return earlier.brings_bytes() && !earlier.lends ? &earlier : nullptr;
}

void Simulation::plan_on_ledger(Flow& flow, Operation& operation) {
    Work& work = operation.work;
    uint64_t& ledger = flow.ledger_value;
    operation.on_ledger = true;
    work.opcode = dice_.pick({IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_ATOMIC_CMP_AND_SWP,
                              IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_WRITE});
    work.remote = flow.ledger.sge(0, sizeof ledger);
    work.swap_or_add = dice_.word();
    work.compare = ledger + dice_.below(2);
    // Without a fence, a READ may see what later requests do.
    const bool read = work.opcode == IBV_WR_RDMA_READ;
    if (std::exchange(flow.ledger_being_read, read) && !read) work.flags |= abi::kSendFence;

    if (work.opcode == IBV_WR_ATOMIC_WRITE) {
        operation.completion = IBV_WC_ATOMIC_WRITE;
        ledger = work.swap_or_add;
        return;
    }
    work.sges = {allocate(flow.from, sizeof ledger)};
    if (work.opcode == IBV_WR_RDMA_WRITE) ledger = work.swap_or_add;
    operation.data.resize(sizeof ledger);
    wire::store_raw(operation.data.data(), ledger);
    if (work.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        operation.completion = IBV_WC_FETCH_ADD;
        ledger += work.swap_or_add;
    } else if (work.opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
        operation.completion = IBV_WC_COMP_SWAP;
        if (ledger == work.compare) ledger = work.swap_or_add;
    } else {
        operation.completion = read ? IBV_WC_RDMA_READ : IBV_WC_RDMA_WRITE;
        if (!read) store(work.sges, operation.data);
    }
}

void Simulation::plan_flush(Flow& flow, Operation& operation) {
    const uint8_t level = dice_.pick({abi::kFlushRange, abi::kFlushRegion});
    operation.completion = abi::kWcFlush;
    operation.work.opcode = abi::kWrFlush;
    operation.work.immediate = abi::Feth{abi::kFlushGlobal, level}.encode();
    operation.work.remote =
        allocate(flow.to, level == abi::kFlushRange ? dice_.below(5 * mtu_) : 0);
}

uint32_t Simulation::pick_size() {
    if (large_left_ > 0 && dice_.percent(20)) {
        --large_left_;
        return (1 << 20) + dice_.below(2 << 20);
    }
    if (dice_.percent(2)) return dice_.below(80 * mtu_);
    return dice_.pick(
        {0U, 1U, mtu_ - 1, mtu_, mtu_ + 1, 2 * mtu_, dice_.below(80), dice_.below(5 * mtu_)});
}

// In a region of its own, at any alignment, with guard bytes on both sides.
ibv_sge Simulation::allocate(Side& side, uint32_t size) {
    constexpr uint32_t kGuard = 16;
    side.regions.push_back(&side.node.add_region(size + 2 * kGuard));
    return side.regions.back()->sge(1 + dice_.below(kGuard), size);
}

Sges Simulation::scatter(Side& side, uint32_t size) {
    Sges sges;
    for (uint32_t cuts = dice_.pick({0, 0, 1, 4}); cuts > 0; --cuts) {
        sges.push_back(allocate(side, dice_.below(size + 1)));
        size -= sges.back().length;
    }
    if (size > 0 || dice_.percent(50)) sges.push_back(allocate(side, size));
    return sges;
}

std::vector<Duration> Simulation::carry(Frame& frame, const wire::Packet& packet) {
    if (loses(packet)) return {};
    if (dice_.percent(marking_)) wire::mark_congestion(frame);

    std::vector<Duration> delays{Network::kLatency};
    if (dice_.percent(reordering_)) delays[0] += dice_.pick<Duration>({1us, 5us, 100us});
    // Some duplicates come long after their operation has completed.
    if (dice_.percent(duplication_)) delays.push_back(dice_.pick<Duration>({2us, 30us, 100ms}));
    return delays;
}

bool Simulation::loses(const wire::Packet& packet) {
    const bool is_answer = wire::describe(packet.headers.opcode).is_response();
    Flow& flow = *std::ranges::find_if(flows_, [&](const Flow& each) {
        const Endpoint& to = is_answer ? each.sender : each.receiver;
        return to.node.number == packet.envelope.ethernet.destination.bytes.back() &&
               to.qp.number == value(packet.headers.destination_qp);
    });
    if (flow.outage_frames_left == 0 && dice_.percent(outages_) &&
        (is_answer || dice_.percent(20))) {
        flow.outage_frames_left = dice_.pick({dice_.below(16), dice_.below(100), UINT_MAX});
        flow.outage_takes_requests = !is_answer;
    }
    const bool in_outage = flow.outage_frames_left > 0 && (is_answer || flow.outage_takes_requests);
    flow.outage_frames_left -= in_outage;
    const bool lost = in_outage || dice_.percent(loss_);
    if (is_answer) {
        flow.answers_lost_in_a_row = lost ? flow.answers_lost_in_a_row + 1 : 0;
        flow.most_answers_lost_in_a_row =
            std::max(flow.most_answers_lost_in_a_row, flow.answers_lost_in_a_row);
    }
    flow.losses += lost;
    return lost;
}

void Simulation::post(Flow& flow) {
    const size_t first = flow.posted;
    const bool extended = dice_.percent(50);
    const auto fill = [](const Operation& operation) {
        if (operation.is_filled_late) store(operation.work.sges, operation.data);
    };
    for (unsigned burst = dice_.below(12); burst > 0; --burst, ++flow.posted) {
        if (flow.posted == flow.operations.size() ||
            flow.posted - flow.completed == flow.sender.sends.capacity())
            break;
        const Operation& operation = flow.operations[flow.posted];
        if (extended || operation.is_placement()) {
            flow.sending.build(flow.posted, operation.work);
        } else {
            flow.sending.add(flow.posted, operation.work);
        }
        if (operation.work.payload == Work::Payload::inlined) wipe(operation.work.sges, SIZE_MAX);
    }
    std::for_each(flow.operations.data() + first, flow.operations.data() + flow.posted, fill);
    flow.sending.publish();

    // Receives::post rings no doorbell, and only that would flush a receive of a failed QP.
    if (!flow.to.srq && flow.receiver.qp.state() == IBV_QPS_ERR) return;
    Receives& ring = flow.to.srq ? *flow.to.shared_receives : flow.receiving.receives;
    const auto is_full = [&] {
        return flow.to.srq ? flow.to.srq->ring.is_full()
                           : flow.receives_held == flow.receiver.receives.capacity();
    };
    while (!flow.unposted_receives.empty() && !is_full() && dice_.percent(eagerness_)) {
        const uint64_t id = flow.unposted_receives.front();
        flow.unposted_receives.pop_front();
        ring.post(id, flow.to.receives[id]);
        ++flow.receives_held;
    }
}

void Simulation::check_send(Flow& flow, const abi::Cqe& entry) const {
    EXPECT(entry.wr_id >= flow.completed && entry.wr_id < flow.posted);
    if (flow.gave_up) {
        EXPECT(entry.status == IBV_WC_WR_FLUSH_ERR && entry.wr_id == flow.completed);
        ++flow.completed;
        return;
    }
    while (flow.completed < entry.wr_id) check_success(flow, false);
    if (entry.status == IBV_WC_RETRY_EXC_ERR) {
        // Each retry must have lost a frame, unless the peer had given up first.
        EXPECT(flow.losses - flow.losses_before_success >= Connection().retry_count ||
               flow.receiver.qp.state() == IBV_QPS_ERR);
        flow.gave_up = true;
        ++flow.completed;
        return;
    }
    if (entry.status != IBV_WC_SUCCESS) fail(EINVAL, "{}", flow.sender.explanations.back().text);
    EXPECT(entry.opcode == flow.operations[entry.wr_id].completion);
    EXPECT(entry.byte_len == flow.operations[entry.wr_id].length());
    flow.losses_before_success = flow.losses_before_step;
    check_success(flow, true);
}

// Of the oldest request that has not completed.
void Simulation::check_success(Flow& flow, bool has_completion) const {
    Operation& operation = flow.operations[flow.completed];
    const Work& work = operation.work;
    EXPECT((signal_all_ || (work.flags & abi::kSendSignaled)) == has_completion);
    if (operation.takes_receive()) EXPECT(flow.received > flow.completed);
    if (operation.writes_own_target()) EXPECT(starts_with({work.remote}, operation.data));
    if (work.payload != Work::Payload::inlined) EXPECT(starts_with(work.sges, operation.data));
    if (!operation.lends) wipe(work.sges, SIZE_MAX);
    if (!operation.on_ledger) wipe({work.remote}, SIZE_MAX);
    operation.succeeded = true;
    ++flow.completed;
}

void Simulation::check_receive(Flow& flow, const abi::Cqe& entry) {
    --flow.receives_held;
    if (entry.status == IBV_WC_WR_FLUSH_ERR) {
        EXPECT(flow.receiver.qp.state() == IBV_QPS_ERR);
        flow.receives_flushed = true;
        return;
    }
    EXPECT(entry.status == IBV_WC_SUCCESS && !flow.receives_flushed);
    const Operation* operation = nullptr;
    do {
        EXPECT(flow.received < flow.posted);
        operation = &flow.operations[flow.received++];
        if (operation->writes_own_target() && !operation->succeeded)
            EXPECT(starts_with({operation->work.remote}, operation->data));
    } while (!operation->takes_receive());

    EXPECT(entry.qpn == flow.receiver.qp.number);
    EXPECT(entry.opcode == (operation->is_send() ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM));
    EXPECT(entry.byte_len == operation->data.size());
    EXPECT(entry.wc_flags == (operation->has_immediate() ? IBV_WC_WITH_IMM : 0));
    if (operation->has_immediate()) EXPECT(entry.immediate == operation->work.immediate);
    if (!operation->is_send()) return;
    const Sges& buffer = flow.to.receives.at(entry.wr_id);
    EXPECT(starts_with(buffer, operation->data));
    wipe(buffer, operation->data.size());
}

void Simulation::check_completions() {
    for (Flow& flow : flows_) {
        while (const auto entry = flow.receiving.poll_receive()) check_receive(flow, *entry);
        while (const auto entry = flow.sending.poll_send()) check_send(flow, *entry);
        flow.losses_before_step = flow.losses;
    }
}

// Wipes only the bytes that the request should have left, so that any others are found later.
void Simulation::check_failed(Flow& flow, const Operation& operation,
                              uint32_t packets_executed) const {
    const Work& work = operation.work;
    const wire::Bytes data = operation.data;
    if (operation.brings_bytes()) {
        const size_t arrived = packets_executed > 0 ? common_prefix(work.sges, data) : 0;
        wipe(work.sges, arrived == data.size() ? arrived : arrived - arrived % mtu_);
        if (operation.on_ledger) return;
        EXPECT(starts_with({work.remote}, data));
        return wipe({work.remote}, SIZE_MAX);
    }
    if (work.payload != Work::Payload::inlined && !operation.borrows)
        EXPECT(starts_with(work.sges, data));
    wipe(work.sges, SIZE_MAX);

    const wire::Bytes delivered =
        data.first(std::min<size_t>(data.size(), packets_executed * mtu_));
    if (operation.writes_own_target()) {
        EXPECT(starts_with({work.remote}, delivered));
        wipe({work.remote}, delivered.size());
    } else if (operation.is_send() && !delivered.empty() && delivered.size() < data.size()) {
        const auto buffer = std::ranges::find_if(
            flow.to.receives, [&](const Sges& each) { return starts_with(each, delivered); });
        EXPECT(buffer != flow.to.receives.end());
        wipe(*buffer, delivered.size());
    }
}

void Simulation::check_end(Flow& flow, Coverage& coverage) const {
    uint32_t psns_left = wire::Psn(flow.receiver.query().rq_psn).since(first_psn_);
    uint64_t ledger = 0;
    for (size_t index = 0; index < flow.operations.size(); ++index) {
        const Operation& operation = flow.operations[index];
        const uint32_t packets = std::max<size_t>(1, (operation.data.size() + mtu_ - 1) / mtu_);
        const uint32_t executed = std::min(packets, psns_left);
        psns_left -= executed;
        if (executed == packets) ledger = operation.ledger_after;
        if (operation.takes_receive()) EXPECT((flow.received > index) == (executed == packets));
        if (operation.succeeded) {
            EXPECT(executed == packets);
            ++coverage.operations;
            coverage.bytes += operation.data.size();
            coverage.atomic_writes += operation.completion == IBV_WC_ATOMIC_WRITE;
            coverage.flushes += operation.completion == abi::kWcFlush;
            coverage.dependent_requests += operation.borrows;
        } else {
            check_failed(flow, operation, executed);
            coverage.failed_yet_executed += executed == packets;
            coverage.failed_halfway += executed > 0 && executed < packets;
        }
    }
    EXPECT(psns_left == 0);
    EXPECT(wire::load_raw<uint64_t>(flow.ledger.bytes.data()) == ledger);

    EXPECT(flow.sender.qp.state() == (flow.gave_up ? IBV_QPS_ERR : IBV_QPS_RTS));
    EXPECT(flow.sender.events ==
           (flow.gave_up && flow.from.srq ? Events{IBV_EVENT_QP_LAST_WQE_REACHED} : Events{}));
    if (!flow.gave_up) EXPECT(flow.sender.query().sq_psn == flow.receiver.query().rq_psn);
    if (flow.receiver.qp.state() == IBV_QPS_ERR && !flow.to.srq) EXPECT(flow.receives_held == 0);
    for (const Explanation& explanation : flow.sender.explanations)
        EXPECT(explanation.blame == abi::Blame::elsewhere);
    coverage.retries_exceeded += flow.gave_up;
    coverage.long_outages_survived +=
        !flow.gave_up && flow.most_answers_lost_in_a_row > Connection().retry_count;
}

void Simulation::run(Coverage& coverage) {
    const Time give_up = network_.now + 1h;
    while (!std::ranges::all_of(flows_, &Flow::is_done)) {
        EXPECT(network_.now < give_up);
        for (Flow& flow : flows_) post(flow);
        network_.workers_sleep = dice_.percent(30);
        network_.step(network_.now + 10ms);
        check_completions();
    }
    // Frames that are still on their way may yet deliver a request that has failed.
    network_.run();
    check_completions();

    for (Flow& flow : flows_) check_end(flow, coverage);
    coverage.pieces_copied_at_post += host_.pieces_copied;
    for (Side* side : {&a_, &b_}) {
        using enum transport::Counter;
        for (const Region* region : side->regions) EXPECT(is_wiped(region->bytes));
        coverage.retransmissions += side->node.count(retransmitted_pkts);
        coverage.timeouts += side->node.count(local_ack_timeout_err);
        coverage.sequence_naks += side->node.count(packet_seq_err);
        coverage.implied_naks += side->node.count(implied_nak_seq_err);
        coverage.rnr_naks += side->node.count(rcvd_rnr_err);
        coverage.duplicates += side->node.count(duplicate_request);
        coverage.overlapped_turns += side->node.overlapped_turns;
        coverage.cnps += side->node.count(rp_cnp_handled);
        // A clean network never makes anybody wait for a timer, or drop a response.
        if (loss_ + outages_ + duplication_ + reordering_ == 0)
            EXPECT(side->node.count(local_ack_timeout_err) +
                       side->node.count(rx_drop_stale_response) ==
                   0);
    }
}

}  // namespace

void simulate(uint64_t seed, Coverage& coverage) { Simulation(seed).run(coverage); }

}  // namespace uroce::test
