#include "net/packet_queue.hpp"

#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <rte_mbuf.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "net/kernel_device.hpp"
#include "net/socket_filter.hpp"
#include "wire/packet.hpp"

namespace uroce::net {
namespace {

// Version 2 of the ring hands over each frame at once; version 3 waits to fill a block.
constexpr uint32_t kBlockSize = 1U << 16;
constexpr uint32_t kSlotsPerBlock = 15;
constexpr uint32_t kSlotSize = kBlockSize / kSlotsPerBlock / 64 * 64;
constexpr uint32_t kBlocks = 192;
constexpr uint32_t kSlots = kBlocks * kSlotsPerBlock;
static_assert(kSlotSize >= TPACKET2_HDRLEN + 2 * TPACKET_ALIGNMENT + wire::kMaxFrameSize);

constexpr size_t kBurst = 64;
constexpr size_t kMacsSize = 2 * sizeof(wire::Mac);
constexpr uint32_t kFanoutIgnoresOutgoing = 0x4000;  // since Linux 6.2, and ignored before

// The host's own traffic is turned away in the kernel, before any copy. Tags are already out of
// the frame by then. The last term is the hop-by-hop header of MLD.
constexpr const char* kWanted =
    "udp dst port 4791 or ether proto 0x8915 or arp or icmp or igmp or icmp6 or ip6[6] == 0";

template <class Value>
int set_option(const Fd& socket, int option, const Value& value) {
    return ::setsockopt(socket.get(), SOL_PACKET, option, &value, sizeof value);
}

uint32_t fanout(uint16_t group, uint32_t flags = 0) {
    return group | (PACKET_FANOUT_HASH | kFanoutIgnoresOutgoing | flags) << 16;
}

bool is_outgoing(const tpacket2_hdr& slot) {
    const auto* address = reinterpret_cast<const uint8_t*>(&slot) + TPACKET_ALIGN(sizeof slot);
    return reinterpret_cast<const sockaddr_ll*>(address)->sll_pkttype == PACKET_OUTGOING;
}

// Puts back the tag that the kernel took out. Fails if the frame was cut or is too long.
bool copy_frame(const tpacket2_hdr& slot, rte_mbuf* frame) {
    const size_t tag_size = slot.tp_status & TP_STATUS_VLAN_VALID ? wire::kVlanTagSize : 0;
    if (slot.tp_snaplen != slot.tp_len || slot.tp_len < wire::kEthernetSize) return false;
    auto* to = reinterpret_cast<uint8_t*>(rte_pktmbuf_append(frame, slot.tp_len + tag_size));
    if (!to) return false;

    const uint8_t* from = reinterpret_cast<const uint8_t*>(&slot) + slot.tp_mac;
    std::memcpy(to, from, kMacsSize);
    if (tag_size) {
        wire::store16(to + kMacsSize, slot.tp_vlan_tpid);
        wire::store16(to + kMacsSize + 2, slot.tp_vlan_tci);
    }
    std::memcpy(to + kMacsSize + tag_size, from + kMacsSize, slot.tp_len - kMacsSize);
    return true;
}

}  // namespace

PacketQueue::PacketQueue(uint32_t interface_index, rte_mempool* pool)
    : pool_(pool), socket_(open_packet_socket()) {
    constexpr std::string_view kAction = "set up a packet socket";
    attach_filter(socket_, kWanted);
    check(set_option(socket_, PACKET_IGNORE_OUTGOING, 1), kAction);
    check(set_option(socket_, PACKET_VERSION, int{TPACKET_V2}), kAction);
    check(set_option(socket_, PACKET_RX_RING, tpacket_req{kBlockSize, kBlocks, kSlotSize, kSlots}),
          kAction);
    ring_ = Mapping(socket_.get(), size_t{kBlocks} * kBlockSize);

    const sockaddr_ll address{.sll_family = AF_PACKET,
                              .sll_protocol = htobe16(ETH_P_ALL),
                              .sll_ifindex = static_cast<int>(interface_index)};
    check(::bind(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
          kAction);
}

std::optional<uint16_t> PacketQueue::start_group() {
    if (set_option(socket_, PACKET_FANOUT, fanout(0, PACKET_FANOUT_FLAG_UNIQUEID)) < 0)
        return std::nullopt;
    uint32_t value = 0;
    socklen_t size = sizeof value;
    check(::getsockopt(socket_.get(), SOL_PACKET, PACKET_FANOUT, &value, &size),
          "read a packet socket's group");
    return static_cast<uint16_t>(value);
}

void PacketQueue::join_group(uint16_t group) {
    check(set_option(socket_, PACKET_FANOUT, fanout(group)), "group packet sockets");
}

tpacket2_hdr& PacketQueue::next_slot() const {
    const size_t offset = next_ / kSlotsPerBlock * kBlockSize + next_ % kSlotsPerBlock * kSlotSize;
    return *reinterpret_cast<tpacket2_hdr*>(ring_.data() + offset);
}

size_t PacketQueue::receive(std::span<rte_mbuf*> frames) {
    size_t count = 0;
    while (count < frames.size()) {
        tpacket2_hdr& slot = next_slot();
        const std::atomic_ref status(slot.tp_status);
        if (!(status.load(std::memory_order_acquire) & TP_STATUS_USER)) break;

        if (!is_outgoing(slot)) {
            rte_mbuf* frame = rte_pktmbuf_alloc(pool_);
            if (!frame) break;
            if (copy_frame(slot, frame)) {
                frames[count++] = frame;
            } else {
                rte_pktmbuf_free(frame);
                missed_.fetch_add(1, std::memory_order_relaxed);
            }
        }
        status.store(TP_STATUS_KERNEL, std::memory_order_release);
        next_ = (next_ + 1) % kSlots;
    }
    return count;
}

size_t PacketQueue::transmit(std::span<rte_mbuf*> frames) {
    const size_t count = std::min(frames.size(), kBurst);
    std::array<iovec, kBurst> pieces;
    std::array<mmsghdr, kBurst> messages;
    for (size_t i = 0; i < count; ++i) {
        pieces[i] = {rte_pktmbuf_mtod(frames[i], void*), frames[i]->data_len};
        messages[i] = {.msg_hdr = {.msg_iov = &pieces[i], .msg_iovlen = 1}};
    }

    size_t taken = 0;
    const auto send = [&] { return ::sendmmsg(socket_.get(), &messages[taken], count - taken, 0); };
    while (taken < count) {
        int sent = send();
        // The socket reports once that its interface was down, even if it is up again.
        if (sent < 0 && errno == ENETDOWN) sent = send();
        if (sent < 0 && errno == EAGAIN) break;
        // What the kernel refuses (link down, too long, dropped by a rule) is lost, as on a wire.
        taken += std::max(sent, 1);
    }
    rte_pktmbuf_free_bulk(frames.data(), taken);
    return taken;
}

uint64_t PacketQueue::missed() {
    tpacket_stats since_last_call{};
    socklen_t size = sizeof since_last_call;
    ::getsockopt(socket_.get(), SOL_PACKET, PACKET_STATISTICS, &since_last_call, &size);
    return missed_ += since_last_call.tp_drops;
}

}  // namespace uroce::net
