// Decides which frames and calls the rules hit. The same seed and the same frames give the same
// faults. Any thread may call it.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <random>
#include <vector>

#include "fault/rule.hpp"
#include "wire/packet.hpp"

namespace uroce::fault {

// A connected QP, by which a frame's PSN is made relative and its sender is known.
struct Connection {
    std::string_view device;
    uint32_t qpn = 0;
    wire::Gid peer;
    uint32_t peer_qpn = 0;
    wire::Psn first_sent;
    wire::Psn first_received;
};

enum class Passage : uint8_t {
    leaving,
    arriving,
    // From another device of this daemon, where the rules that name no device have seen it.
    arriving_within,
};

struct Hit {
    Action action{};
    Duration time{};
    uint32_t qpn = 0;  // the frame's QP on this device, if it has one
    uint64_t random = 0;
    std::string rule;
};

class Injector {
public:
    static constexpr size_t kMaxRules = 256;

    void seed(uint64_t seed);
    void add(const Rule& rule);
    void clear();
    std::vector<std::pair<std::string, uint64_t>> hits_by_rule() const;

    // The connection must stay where it is until it is forgotten.
    void note(const Connection& connection);
    void forget(const Connection& connection);

    bool watches_frames() const { return watches_frames_.load(std::memory_order_relaxed); }
    // Every rule counts the frame, and the first that hits decides.
    std::optional<Hit> judge(const wire::Packet& packet, std::string_view device, Passage passage,
                             Time now);

    bool watches_verb(std::string_view verb) const;
    // Throws the rule's error if this call is to fail.
    void judge_call(std::string_view verb, std::string_view device);
    // The device's capabilities, as `limit` rules have lowered them.
    abi::Capabilities limits(std::string_view device) const;

private:
    struct Active {
        Rule rule;
        std::mt19937_64 random;
        uint64_t matches = 0;
        uint64_t hits = 0;
        Time end = kNever;

        bool is_due();
    };
    // A device's QP, or the peer's GID and QP.
    using End = std::tuple<std::string_view, wire::Gid, uint32_t>;

    const Connection* find(const wire::Packet& packet, std::string_view device, bool leaving) const;
    void reseed(size_t index);

    mutable std::mutex lock_;
    uint64_t seed_ = 0;
    std::vector<Active> rules_;
    std::map<End, const Connection*> connections_;
    std::atomic<bool> watches_frames_ = false;
};

}  // namespace uroce::fault
