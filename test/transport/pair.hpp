// The fixture of the directed tests: two nodes with a QP and a region each.
#pragma once

#include <algorithm>
#include <numeric>

#include "support/catch.hpp"
#include "support/rig.hpp"

namespace uroce::test {

using abi::Blame;
using transport::Counter;
using wire::Operation;
using wire::Syndrome;
using Statuses = std::vector<ibv_wc_status>;

inline const Statuses kSucceeded{IBV_WC_SUCCESS};

struct Pair {
    static constexpr uint32_t kSize = 16384;

    explicit Pair(const QpOptions& options = {})
        : a(left.add_qp(options)), b(right.add_qp(options)) {
        std::iota(ours.bytes.begin(), ours.bytes.end(), 1);
        network.link = [this](Frame& frame, const wire::Packet& packet) {
            frames.push_back(frame);
            return lose && lose(packet) ? std::vector<Duration>{} : std::vector{Network::kLatency};
        };
    }

    Work transfer(ibv_wr_opcode opcode, uint32_t size, size_t offset = 0) const {
        return {opcode, {ours.sge(offset, size)}, theirs.sge(offset, size)};
    }
    Statuses run(const std::vector<Work>& requests) {
        for (const Work& work : requests) a.post(work);
        network.run();
        return a.send_cq.statuses();
    }
    bool arrived(size_t size) const {
        return std::equal(ours.bytes.data(), &ours.bytes[size], theirs.bytes.data());
    }
    bool untouched() const { return theirs.bytes == Frame(kSize); }

    // Hands `to` a packet as if from its peer.
    void forge(Endpoint& to, wire::Headers headers, size_t payload_size = 0) {
        const Node& from = &to.node == &left ? right : left;
        headers.destination_qp = wire::Qpn{to.qp.number};
        network.inject(
            build_frame(from.path_to(to.node).envelope, headers, Frame(payload_size, 7)));
        network.run_for(1ms);
    }
    wire::Headers last_sent() const { return parse_valid(frames.back()).headers; }

    Network network;
    Node& left = network.add_node();
    Node& right = network.add_node();
    Endpoint& a;
    Endpoint& b;
    Region& ours = left.add_region(kSize);
    Region& theirs = right.add_region(kSize);
    std::function<bool(const wire::Packet&)> lose;
    std::vector<Frame> frames;
};

constexpr wire::Opcode rc(Operation operation) {
    return wire::opcode(wire::Service::rc, operation);
}

// The QP's latest explanation must contain these words.
inline void check_told(const Endpoint& endpoint, Blame blame, const std::string& words) {
    INFO("expected: " << words);
    REQUIRE(!endpoint.explanations.empty());
    const Explanation& latest = endpoint.explanations.back();
    INFO(latest.text);
    CHECK(latest.text.contains(words));
    CHECK(latest.blame == blame);
}

}  // namespace uroce::test
