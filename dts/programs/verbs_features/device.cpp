// What the device says of itself: its limits, its capability flags and its paths in sysfs.
#include <sys/stat.h>

#include <cstring>
#include <filesystem>
#include <fstream>

#include "fixture.hpp"

namespace features {
namespace {

// Each is granted, and one more is refused.
void queue_limits() {
    const Nic nic;
    const ibv_device_attr device = attributes_of(nic.context).orig_attr;
    const Cq cq = create_cq(nic.context, device.max_cqe);
    REQUIRE(cq->cqe >= device.max_cqe);
    REQUIRE(!ibv_create_cq(nic.context, device.max_cqe + 1, nullptr, nullptr, 0));

    const uint32_t requests = device.max_qp_wr;
    const uint32_t sges = device.max_sge;
    const ibv_qp_cap largest{requests, requests, sges, sges};
    const Qp qp = create_qp(nic.pd, cq.get(), IBV_QPT_RC, largest);
    for (const auto field : {&ibv_qp_cap::max_send_wr, &ibv_qp_cap::max_recv_wr,
                             &ibv_qp_cap::max_send_sge, &ibv_qp_cap::max_recv_sge}) {
        ibv_qp_init_attr wanted{nullptr, cq.get(), cq.get(), nullptr, largest, IBV_QPT_RC};
        ++(wanted.cap.*field);
        REQUIRE(!ibv_create_qp(nic.pd, &wanted) && errno == EINVAL);
    }
    create_srq(nic.pd, device.max_srq_wr, device.max_srq_sge);
    ibv_srq_init_attr longer{.attr = {device.max_srq_wr + 1U, 1}};
    REQUIRE(!ibv_create_srq(nic.pd, &longer) && errno == EINVAL);

    // A full send queue of READs, each into as many pieces as there may be.
    const Buffer source(nic.pd, 1);
    const Buffer target(nic.pd, 2);
    connect(qp.get(), {query_gid(nic.context, 0), qp->qp_num},
            {.reads_and_atomics = static_cast<uint8_t>(device.max_qp_rd_atom)});
    std::vector<ibv_sge> pieces(device.max_sge_rd);
    for (size_t i = 0; i < pieces.size(); ++i)
        pieces[i] = sge_of(target.region.get(), &target.bytes[2 * i], 1);
    ibv_send_wr read = request(IBV_WR_RDMA_READ, source.remote());
    read.sg_list = pieces.data();
    for (uint32_t i = 0; i < requests; ++i) {
        read.num_sge = i % 1024 == 0 ? device.max_sge_rd : 1;
        post_send(qp.get(), read);
    }
    ibv_send_wr* refused = nullptr;
    REQUIRE(ibv_post_send(qp.get(), &read, &refused) == ENOMEM);
    for (uint32_t i = 0; i < requests; ++i) next_success(cq.get());
    for (size_t i = 0; i < pieces.size(); ++i) REQUIRE(target.bytes[2 * i] == source.bytes[i]);
}

// Prints what is reported for sizes that a ConnectX rounds up.
void queue_sizes() {
    const Nic nic;
    const Cq cq = create_cq(nic.context, 16);
    ibv_qp_init_attr wanted{nullptr, cq.get(), cq.get(), nullptr, {128, 1, 1, 1, 64}, IBV_QPT_RC};
    const Qp qp(must(ibv_create_qp(nic.pd, &wanted), "create a QP"));
    const ibv_qp_cap cap = attributes_of(qp.get()).cap;
    REQUIRE(std::memcmp(&cap, &wanted.cap, sizeof cap) == 0);
    ibv_srq_attr shared{};
    must(ibv_query_srq(create_srq(nic.pd, 8, 2).get(), &shared), "query an SRQ");
    fmt::print("{} {} {} {} {} {}\n", cq->cqe, cap.max_send_wr, cap.max_recv_wr,
               cap.max_inline_data, shared.max_wr, shared.max_sge);

    // One structure serves many QPs, so what was granted is asked for next.
    for (int i = 0; i < 16; ++i) Qp(must(ibv_create_qp(nic.pd, &wanted), "create a QP")).reset();
    REQUIRE(wanted.cap.max_send_wr <= 256 && wanted.cap.max_inline_data <= 316);
}

// As libfabric finds the limit: by asking until a QP is granted.
void inline_limit() {
    const Nic nic;
    const Buffer target(nic.pd, 1);
    const Cq cq = create_cq(nic.context, 4);
    ibv_qp_init_attr wanted{nullptr, cq.get(), cq.get(), nullptr, {1, 1, 1, 1, kSize}, IBV_QPT_RC};
    Qp qp;
    for (; !(qp = Qp(ibv_create_qp(nic.pd, &wanted))); wanted.cap.max_inline_data -= 16)
        REQUIRE(errno == EINVAL && wanted.cap.max_inline_data > 512);

    connect(qp.get(), {query_gid(nic.context, 0), qp->qp_num});
    const Bytes unregistered = pattern(2, wanted.cap.max_inline_data);
    ibv_send_wr write = request(IBV_WR_RDMA_WRITE, target.remote());
    write.send_flags |= IBV_SEND_INLINE;
    REQUIRE(perform(qp.get(), write, {number(unregistered.data()), wanted.cap.max_inline_data}) ==
            IBV_WC_SUCCESS);
    REQUIRE(std::equal(unregistered.begin(), unregistered.end(), target.bytes.begin()));
}

// One end moves from GID 0 to GID 1, and the other follows.
void path_migration() {
    const Nic nic;
    const Buffer source(nic.pd, 1);
    const Buffer target(nic.pd, 2);
    const Link link(nic.pd);
    const auto write = [&](ibv_qp* qp, uint32_t size) {
        return perform(qp, request(IBV_WR_RDMA_WRITE, target.remote()), source.sge(size));
    };
    for (ibv_qp* qp : {link.client.qp, link.server.qp})
        move_to(qp, IBV_QPS_RTS,
                {.path_mig_state = IBV_MIG_REARM,
                 .alt_ah_attr = address_of(query_gid(nic.context, 1), {.gid_index = 1}),
                 .alt_port_num = kPort,
                 .alt_timeout = 16},
                IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE);
    REQUIRE(write(link.client.qp, 1) == IBV_WC_SUCCESS);
    REQUIRE(attributes_of(link.server.qp).path_mig_state == IBV_MIG_ARMED);

    move_to(link.client.qp, IBV_QPS_RTS, {.path_mig_state = IBV_MIG_MIGRATED},
            IBV_QP_PATH_MIG_STATE);
    REQUIRE(write(link.client.qp, kSize) == IBV_WC_SUCCESS && target.bytes == source.bytes);
    for (ibv_qp* qp : {link.client.qp, link.server.qp}) {
        REQUIRE(next_event(nic.context, IBV_EVENT_PATH_MIG).element.qp == qp);
        REQUIRE(attributes_of(qp).ah_attr.grh.sgid_index == 1);
    }
}

void receiver_not_ready() {
    const Nic nic;
    const Link link(nic.pd, IBV_QPT_RC, nullptr, {.rnr_retries = 2});
    REQUIRE(perform(link.client.qp, link.message()) == IBV_WC_RNR_RETRY_EXC_ERR);
}

void qkey_counter() {
    const Nic nic;
    const Buffer inbox(nic.pd, 1);
    const Link link(nic.pd, IBV_QPT_UD);
    const uint32_t before = query_port(nic.context).qkey_viol_cntr;
    ibv_send_wr wrong = link.message();
    ++wrong.wr.ud.remote_qkey;
    expect_message(link.server.qp, inbox.sge());
    REQUIRE(perform(link.client.qp, wrong, inbox.sge(1)) == IBV_WC_SUCCESS);
    REQUIRE(link.send().byte_len == kGrhSize);
    REQUIRE(query_port(nic.context).qkey_viol_cntr == before + 1);
}

// Prints a UD QP's number. The test sends it one datagram with a wrong P_Key, then a good one.
void pkey_counter() {
    const Nic nic;
    const Buffer inbox(nic.pd, 1);
    const Link link(nic.pd, IBV_QPT_UD);
    expect_message(link.server.qp, inbox.sge());
    cases::say(fmt::format("QP {}", link.server.qp->qp_num).c_str());
    next_success(link.server.cq);
    REQUIRE(query_port(nic.context).bad_pkey_cntr == 1);
}

// The test takes the link down and up once this has spoken.
void port_events() {
    const Nic nic;
    cases::say("waiting");
    REQUIRE(next_event(nic.context, IBV_EVENT_PORT_ERR).element.port_num == kPort);
    REQUIRE(next_event(nic.context, IBV_EVENT_PORT_ACTIVE).element.port_num == kPort);
    REQUIRE(query_port(nic.context).state == IBV_PORT_ACTIVE);
}

void rate_limit() {
    const Nic nic;
    const Buffer source(nic.pd, 1);
    const Buffer inbox(nic.pd, 2);
    const uint32_t types = attributes_of(nic.context).packet_pacing_caps.supported_qpts;
    REQUIRE(types == (1 << IBV_QPT_RC | 1 << IBV_QPT_UC | 1 << IBV_QPT_UD));
    for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD}) {
        const Link link(nic.pd, type);
        ibv_qp_rate_limit_attr wanted{.rate_limit = 8000};  // in kb/s: a byte a microsecond
        must(ibv_modify_qp_rate_limit(link.client.qp, &wanted), "limit a QP's rate");
        const uroce::Time start = uroce::Clock::now();
        for (int i = 0; i < 100; ++i) {
            expect_message(link.server.qp, inbox.sge());
            link.send(source.sge(1000));
        }
        REQUIRE(uroce::Clock::now() - start > std::chrono::milliseconds(90));
    }
}

std::string line_of(const std::filesystem::path& file) {
    std::string line;
    REQUIRE(std::getline(std::ifstream(file), line).good());
    return line;
}

std::string in_groups(const void* data, size_t size) {
    std::string text;
    for (size_t i = 0; i < size; ++i)
        text += fmt::format("{}{:02x}", i && i % 2 == 0 ? ":" : "",
                            static_cast<const uint8_t*>(data)[i]);
    return text;
}

void sysfs() {
    namespace fs = std::filesystem;
    const Nic nic;
    ibv_device* device = nic.context->device;
    const fs::path folder = device->ibdev_path;
    for (const fs::path& top : {folder, fs::path(device->dev_path)})
        for (const fs::directory_entry& entry :
             fs::recursive_directory_iterator(top, fs::directory_options::follow_directory_symlink))
            REQUIRE(entry.is_directory() || !line_of(entry).empty());
    REQUIRE(fs::is_character_file(fs::path("/dev/infiniband") / device->dev_name));
    REQUIRE(line_of(fs::path(device->dev_path) / "ibdev") == device->name);
    REQUIRE(fs::equivalent(fs::path(device->dev_path) / "device", folder / "device"));

    const ibv_device_attr attributes = attributes_of(nic.context).orig_attr;
    REQUIRE(attributes.sys_image_guid != 0 && attributes.node_guid == ibv_get_device_guid(device));
    REQUIRE(line_of(folder / "sys_image_guid") == in_groups(&attributes.sys_image_guid, 8));
    REQUIRE(line_of(folder / "node_guid") == in_groups(&attributes.node_guid, 8));
    for (int index = 0; index < query_port(nic.context).gid_tbl_len; ++index) {
        const ibv_gid gid = query_gid(nic.context, index);
        REQUIRE(line_of(folder / fmt::format("ports/1/gids/{}", index)) == in_groups(&gid, 16));
        ibv_gid_entry entry{};
        const bool in_use = ibv_query_gid_ex(nic.context, kPort, index, &entry, 0) == 0;
        for (const char* name : {"types", "ndevs"})
            REQUIRE(fs::exists(folder / fmt::format("ports/1/gid_attrs/{}/{}", name, index)) ==
                    in_use);
    }
}

}  // namespace

cases::Table device_cases() {
    return {{"queue-limits", queue_limits},
            {"queue-sizes", queue_sizes},
            {"inline-limit", inline_limit},
            {"path-migration", path_migration},
            {"receiver-not-ready", receiver_not_ready},
            {"qkey-counter", qkey_counter},
            {"pkey-counter", pkey_counter},
            {"port-events", port_events},
            {"rate-limit", rate_limit},
            {"sysfs", sysfs}};
}

}  // namespace features
