#include "objects/attributes.hpp"

#include "abi/flush.hpp"
#include "base/text.hpp"
#include "objects/device.hpp"

namespace uroce::objects {
namespace {

constexpr uint8_t kPhysicalLinkUp = 5;
constexpr uint8_t kPhysicalDisabled = 3;

// InfiniBand's speed and width codes for an Ethernet rate. An unknown rate counts as 100 Gb/s.
std::pair<uint8_t, uint8_t> speed_and_width(uint32_t megabits) {
    constexpr uint8_t kOneLane = 1, kFourLanes = 2;
    struct Row {
        uint32_t up_to;
        uint8_t speed;
        uint8_t width;
    };
    constexpr Row kRows[] = {{0, 32, kFourLanes},      {2500, 1, kOneLane},
                             {10000, 4, kOneLane},     {25000, 32, kOneLane},
                             {40000, 4, kFourLanes},   {50000, 64, kOneLane},
                             {100000, 32, kFourLanes}, {200000, 64, kFourLanes}};
    for (const Row& row : kRows)
        if (megabits <= row.up_to) return {row.speed, row.width};
    return {128, kFourLanes};
}

}  // namespace

ibv_device_attr_ex device_attributes(const Device& device) {
    constexpr uint32_t kSendAndReceive = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV;
    constexpr uint32_t kUnreliable = kSendAndReceive | IBV_ODP_SUPPORT_SRQ_RECV;
    constexpr uint32_t kReliable = kUnreliable | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ |
                                   IBV_ODP_SUPPORT_ATOMIC | abi::kOdpSupportFlush |
                                   abi::kOdpSupportAtomicWrite;
    const abi::Capabilities limits = device.limits();

    ibv_device_attr_ex all{};
    ibv_device_attr& basic = all.orig_attr;
    set_text(basic.fw_ver, UROCE_VERSION);
    basic.node_guid = basic.sys_image_guid = device.guid;
    basic.vendor_id = device.config.vendor_id;
    basic.vendor_part_id = device.config.part_id;
    basic.device_cap_flags = IBV_DEVICE_BAD_PKEY_CNTR | IBV_DEVICE_BAD_QKEY_CNTR |
                             IBV_DEVICE_AUTO_PATH_MIG | IBV_DEVICE_PORT_ACTIVE_EVENT |
                             IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_RC_RNR_NAK_GEN |
                             IBV_DEVICE_SRQ_RESIZE | IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_XRC |
                             IBV_DEVICE_MEM_MGT_EXTENSIONS | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
    basic.atomic_cap = IBV_ATOMIC_HCA;
    basic.page_size_cap = ~uint64_t{0xfff};
    basic.max_mr_size = limits.max_mr_size;
    basic.max_qp = limits.max_qp;
    basic.max_qp_wr = limits.max_qp_wr;
    basic.max_sge = basic.max_sge_rd = basic.max_srq_sge = limits.max_sge;
    basic.max_cq = limits.max_cq;
    basic.max_cqe = limits.max_cqe;
    basic.max_mr = limits.max_mr;
    basic.max_mw = limits.max_mw;
    basic.max_pd = limits.max_pd;
    basic.max_ah = limits.max_ah;
    basic.max_srq = limits.max_srq;
    basic.max_srq_wr = limits.max_srq_wr;
    basic.max_qp_rd_atom = basic.max_qp_init_rd_atom = limits.max_qp_rd_atom;
    basic.max_res_rd_atom = limits.max_qp * limits.max_qp_rd_atom;
    basic.max_mcast_grp = abi::kMaxMulticastGroups;
    basic.max_mcast_qp_attach = abi::kMaxQpsPerGroup;
    basic.max_total_mcast_qp_attach = abi::kMaxMulticastGroups * abi::kMaxQpsPerGroup;
    basic.max_pkeys = 1;
    basic.local_ca_ack_delay = 15;
    basic.phys_port_cnt = all.phys_port_cnt_ex = 1;

    all.device_cap_flags_ex =
        basic.device_cap_flags | abi::kDeviceFlushGlobal | abi::kDeviceAtomicWrite;
    all.odp_caps = {IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT,
                    {kReliable, kUnreliable | IBV_ODP_SUPPORT_WRITE, kUnreliable}};
    all.xrc_odp_caps = kReliable & ~IBV_ODP_SUPPORT_RECV;
    all.completion_timestamp_mask = UINT64_MAX;
    all.hca_core_clock = 1'000'000;  // in kHz, so timestamps are nanoseconds
    all.max_dm_size = abi::kMaxDeviceMemory;
    all.packet_pacing_caps = {1, UINT32_MAX,
                              1U << IBV_QPT_RC | 1U << IBV_QPT_UC | 1U << IBV_QPT_UD};
    return all;
}

ibv_port_attr port_attributes(const Device& device) {
    const worker::Port::Link link = device.link();
    const auto [speed, width] = speed_and_width(link.megabits);
    return {.state = link.up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN,
            .max_mtu = IBV_MTU_4096,
            .active_mtu = static_cast<ibv_mtu>(device.active_mtu().code()),
            .gid_tbl_len = abi::kMaxGids,
            .port_cap_flags = IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
            .max_msg_sz = wire::kMaxMessage,
            .pkey_tbl_len = 1,
            .max_vl_num = 1,
            .active_width = width,
            .active_speed = speed,
            .phys_state = link.up ? kPhysicalLinkUp : kPhysicalDisabled,
            .link_layer = IBV_LINK_LAYER_ETHERNET,
            .flags = IBV_QPF_GRH_REQUIRED};
}

abi::QueryGids::Reply gid_table(const Device& device) {
    abi::QueryGids::Reply table{};
    for (const addressing::GidEntry& gid : device.stack().gids()) {
        abi::QueryGids::Entry& out = table.entries[gid.index];
        out.entry = {.gid_index = gid.index,
                     .port_num = 1,
                     .gid_type = gid.type == wire::RoceType::v2 ? IBV_GID_TYPE_ROCE_V2
                                                                : IBV_GID_TYPE_ROCE_V1,
                     .ndev_ifindex = gid.interface_index};
        wire::store_raw(out.entry.gid.raw, gid.address);
        wire::store_raw(out.mac, gid.mac);
        out.vlan = gid.vlan.value();
    }
    return table;
}

}  // namespace uroce::objects
