#include "addressing/arp.hpp"

#include <array>

#include "addressing/ip.hpp"

namespace uroce::addressing {
namespace {

using namespace wire;

enum class Operation : uint8_t { request = 1, reply = 2 };

// Ethernet, IPv4, the sizes of their addresses, and the operation's high byte.
constexpr std::array<uint8_t, 7> kPreamble{0, 1, 8, 0, 6, 4, 0};

struct Message {
    std::array<uint8_t, 7> preamble = kPreamble;
    Operation operation{};
    Mac sender_mac;
    std::array<uint8_t, 4> sender_ip{};
    Mac target_mac;
    std::array<uint8_t, 4> target_ip{};
};
static_assert(sizeof(Message) == 28);

void send(const Link& link, const Ethernet& ethernet, Operation operation, const GidEntry& from,
          Mac target_mac, const Gid& target_ip) {
    Message message{.operation = operation, .sender_mac = from.mac, .target_mac = target_mac};
    std::memcpy(message.sender_ip.data(), from.address.ipv4(), 4);
    std::memcpy(message.target_ip.data(), target_ip.ipv4(), 4);
    std::array<uint8_t, sizeof message> bytes{};
    store_raw(bytes.data(), message);
    link.send(ethernet, EtherType::arp, bytes);
}

}  // namespace

void send_arp_request(const Link& link, const GidEntry& from, const Gid& target,
                      std::optional<Mac> mac) {
    send(link, {mac.value_or(kBroadcastMac), from.mac, from.vlan}, Operation::request, from, {},
         target);
}

bool receive_arp(const Link& link, Neighbors& neighbors, const Ethernet& ethernet, Bytes bytes,
                 Time now) {
    if (bytes.size() < sizeof(Message)) return false;
    const auto message = load_raw<Message>(bytes.data());
    const bool is_request = message.operation == Operation::request;
    if (message.preamble != kPreamble || message.sender_mac.is_group() ||
        (!is_request && message.operation != Operation::reply))
        return false;

    const NeighborKey sender{ethernet.vlan, Gid::from_ipv4(message.sender_ip.data())};
    const GidEntry* own = link.table.find(Gid::from_ipv4(message.target_ip.data()), ethernet.vlan);
    // Answering somebody who claims our own address would start a quarrel.
    if (own && own->address == sender.ip) return false;
    if (own && is_request && is_unicast(sender.ip))
        neighbors.introduce(sender, message.sender_mac, now);
    else
        neighbors.confirm(sender, message.sender_mac, now);

    if (own && is_request && !own->kernel_answers) {
        Ethernet answer = answer_to(ethernet, *own);
        answer.destination = message.sender_mac;
        send(link, answer, Operation::reply, *own, message.sender_mac, sender.ip);
    }
    return own != nullptr;
}

}  // namespace uroce::addressing
