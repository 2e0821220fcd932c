// What the protocols beside RoCE share: the device's addresses, and a way to send.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "addressing/gid_table.hpp"
#include "wire/packet.hpp"

namespace uroce::addressing {

struct Link {
    const GidTable& table;
    std::function<void(wire::Bytes frame)> transmit;

    void send(const wire::Ethernet& ethernet, wire::EtherType type, wire::Bytes payload) const {
        constexpr size_t kShortestFrame = 60;
        std::vector<uint8_t> frame(wire::kEthernetSize + wire::kVlanTagSize);
        frame.resize(wire::build_ethernet(frame, ethernet, type));
        frame.insert(frame.end(), payload.begin(), payload.end());
        frame.resize(std::max(frame.size(), kShortestFrame));
        transmit(frame);
    }
};

// The Ethernet header of an answer: on the question's VLAN, with its priority.
inline wire::Ethernet answer_to(const wire::Ethernet& question, const GidEntry& from) {
    return {question.source, from.mac, question.vlan, question.priority};
}

}  // namespace uroce::addressing
