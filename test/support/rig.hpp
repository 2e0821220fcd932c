// Engines on a network in virtual time, with the program's side of their rings.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transport/engine.hpp"

namespace uroce::test {

using namespace std::chrono_literals;
using Frame = std::vector<uint8_t>;
using Sges = std::vector<ibv_sge>;
using Events = std::vector<ibv_event_type>;

inline constexpr transport::PdId kPd{1};
inline constexpr transport::PdId kOtherPd{2};
inline constexpr uint32_t kQkey = 0x11111111;
inline constexpr uint32_t kAllAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                                       IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC |
                                       IBV_ACCESS_MW_BIND | abi::kAccessFlushGlobal;

// This process's memory, less one range that counts as unmapped.
class LocalMemory final : public dma::AddressSpace {
public:
    size_t transfer(dma::Direction direction, std::span<const iovec> local,
                    std::span<const iovec> remote) override;
    void unmap(const ibv_sge& range) { hole_ = range; }
    bool takes_single_stores() const override { return !stores_twice; }
    bool exists() override { return !has_ended; }

    bool stores_twice = false;
    bool has_ended = false;

private:
    ibv_sge hole_{};
};

class OwnedRing : public abi::Ring {
public:
    OwnedRing(uint32_t capacity, uint32_t stride);

private:
    struct alignas(abi::kCacheLine) Line {
        uint8_t bytes[abi::kCacheLine];
    };
    std::vector<Line> lines_;
};

struct Region {
    Region(dma::AddressSpace& space, uint32_t key, size_t size, uint32_t access,
           transport::PdId pd);

    uint64_t address(size_t offset = 0) const {
        return reinterpret_cast<uint64_t>(bytes.data()) + offset;
    }
    ibv_sge sge(size_t offset, uint32_t length) const { return {address(offset), length, key}; }

    Frame bytes;
    const uint32_t key;
    transport::Key entry;
};

inline wire::MutableBytes bytes_of(const ibv_sge& sge) {
    return {reinterpret_cast<uint8_t*>(sge.addr), sge.length};
}

class Cq {
public:
    explicit Cq(uint32_t capacity);

    // Copies a payload out of its CQE, as the verbs library does.
    std::optional<abi::Cqe> poll();
    std::vector<abi::Cqe> poll_all();
    std::vector<ibv_wc_status> statuses();

    abi::CqHeader header{};
    OwnedRing ring;
    transport::CompletionQueue queue;
    unsigned notifications = 0;
    Events events;
};

class ReceiveRing : public OwnedRing {
public:
    static constexpr uint32_t kMostSges = 7;

    explicit ReceiveRing(uint32_t capacity) : OwnedRing(capacity, 128) {}
    bool is_full() const { return header().produced - header().consumed == capacity(); }
    // Returns whether the doorbell must ring.
    bool post(uint64_t wr_id, const Sges& sges);
};

struct Srq {
    ReceiveRing ring{16};
    transport::ReceiveQueue queue{ring, kPd};
    Events events;
};

// A send work request. `remote` lends its address and key.
struct Work {
    enum class Payload : uint8_t { in_memory, inlined, copied };

    ibv_wr_opcode opcode = IBV_WR_SEND;
    Sges sges;
    ibv_sge remote{};
    uint8_t flags = abi::kSendSignaled;
    uint32_t immediate = 0;
    uint64_t swap_or_add = 0;
    uint64_t compare = 0;
    uint32_t srq_number = 0;
    std::optional<abi::SendWqe::Datagram> datagram;
    std::optional<abi::SendWqe::Bind> bind;
    Payload payload = Payload::in_memory;
};

struct QpOptions {
    ibv_qp_type type = IBV_QPT_RC;
    uint32_t send_depth = 64;
    uint32_t cq_depth = 256;
    bool signal_all = false;
    Srq* srq = nullptr;
    const void* xrc_domain = nullptr;
    uint64_t cookie = 0;
};

struct Connection {
    ibv_mtu mtu = IBV_MTU_1024;
    uint32_t psn = 100;
    uint8_t timeout = 14;
    uint8_t retry_count = 7;
    uint8_t rnr_retry = 7;
    uint8_t rnr_timer = 12;
    uint8_t reads = 4;
    uint32_t access = kAllAccess;
    wire::VlanId vlan;
    wire::NetworkType network = wire::NetworkType::ipv4;
    ibv_qp_state state = IBV_QPS_RTS;  // where to stop
};

// From one node to another, by their numbers.
addressing::Path path_between(uint8_t from, uint8_t to, const Connection& how = {});
// The modifications that take a QP from RESET to `how.state`.
std::vector<transport::Modification> steps_to_connect(ibv_qp_type type, uint32_t peer_qpn,
                                                      const addressing::Path& path,
                                                      const Connection& how);

struct Explanation {
    abi::Blame blame;
    std::string text;
};

class Node;

// A QP, with a program that writes its rings by hand and so can post anything at all.
class Endpoint {
public:
    static constexpr uint32_t kMostInline = 64;

    Endpoint(Node& node, uint32_t number, const QpOptions& options);

    void connect(const Endpoint& peer, const Connection& how);
    void modify(const transport::Modification& change);
    void move_to(ibv_qp_state state);
    ibv_qp_attr query() { return transport::Engine::query(qp); }

    void post(const Work& work);
    void post_receive(uint64_t wr_id, const Sges& sges);
    void publish(uint32_t produced);

    Node& node;
    OwnedRing sends;
    ReceiveRing receives{16};
    Cq send_cq;
    Cq receive_cq;
    Events events;
    std::vector<Explanation> explanations;
    transport::Qp qp;
};

// A device with one worker. Node N has the addresses 192.0.2.N and 2001:db8::N.
class Node {
public:
    explicit Node(uint8_t number);
    ~Node();

    Endpoint& add_qp(const QpOptions& options = {});
    Srq& add_srq();
    Region& add_region(size_t size, uint32_t access = kAllAccess, transport::PdId pd = kPd);
    uint32_t add_window(transport::KeyKind kind);
    uint32_t add_address_handle(const Node& to, const Connection& how = {},
                                transport::PdId pd = kPd);
    addressing::Path path_to(const Node& to, const Connection& how = {}) const {
        return path_between(number, to.number, how);
    }
    uint64_t count(transport::Counter counter) { return engine.environment().counters[counter]; }

    // One turn of the engine. Returns the frames that it sends.
    std::vector<Frame> turn(Time now, const std::vector<Frame>& arrivals);

    const uint8_t number;
    transport::DeviceTables& tables;
    transport::Engine engine;
    LocalMemory memory;
    size_t buffers = transport::BuiltFrames::kCapacity;
    size_t budget = 64;
    // Transmits before it receives, and has the copies of both made together, as a worker does
    // when it uses its DMA helper.
    bool overlaps_copies = false;
    uint64_t overlapped_turns = 0;  // in which both kinds of copy were outstanding

private:
    size_t allocate(std::span<transport::BuiltFrames::Buffer> spares);
    void make_copies();

    std::unique_ptr<uint8_t[]> frame_memory_;
    uint32_t last_number_;
    std::deque<Region> regions_;
    std::deque<transport::Key> windows_;
    std::deque<transport::AddressHandle> address_handles_;
    std::deque<Srq> srqs_;
    std::deque<Endpoint> endpoints_;
};

class Network {
public:
    // Returns the delay of each copy that arrives, and may change the frame.
    using Link = std::function<std::vector<Duration>(Frame&, const wire::Packet&)>;
    static constexpr Duration kLatency = 2us;

    Node& add_node();
    void inject(Frame frame, Duration delay = kLatency);

    // Gives each node a turn, then moves time on to the next event or to `limit`. False if nothing
    // more will happen before that.
    bool step(Time limit = kNever);
    // Runs until nothing more will happen.
    void run() {
        while (step()) {
        }
    }
    void run_for(Duration span);

    Time now = Time(1s);
    Link link;
    bool workers_sleep = true;

private:
    std::deque<Node> nodes_;
    std::deque<std::multimap<Time, Frame>> in_flight_;  // to each node
};

// Throws unless the frame is valid, ICRC included.
wire::Packet parse_valid(const Frame& frame);
Frame build_frame(const wire::Envelope& envelope, const wire::Headers& headers,
                  wire::Bytes payload = {});
void connect(Endpoint& a, Endpoint& b, const Connection& how = {});

}  // namespace uroce::test
