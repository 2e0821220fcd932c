// Makes the one mistake that its argument names, and fails unless the verbs answer as they should.
// It prints the numbers that an explanation should mention, as NAME=VALUE.
#include <sys/mman.h>

#include <map>
#include <vector>

#include "verbs.hpp"

namespace {

using namespace verbs;
using uroce::fail;

constexpr uint32_t kLength = 8192;
constexpr int kToInit = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
constexpr int kToRtr = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                       IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;

void refused(int error, int expected = EINVAL) {
    if (error != expected) fail(EPROTO, "the verb gave {}, not {}", error, expected);
}

void refused(const void* object, int expected = EINVAL) { refused(object ? 0 : errno, expected); }

void completes(const Cq& cq, ibv_wc_status expected) {
    const ibv_wc_status status = wait_completion(cq.get()).status;
    if (status != expected) fail(EPROTO, "the status is \"{}\"", ibv_wc_status_str(status));
}

// QP a sends from `local` to QP b, which has `remote`.
struct Scene {
    Scene() { use(IBV_QPT_RC); }

    void use(ibv_qp_type type) {
        a = create_qp(pd.get(), cq_a.get(), type);
        b = create_qp(pd.get(), cq_b.get(), type);
    }
    void link(const Path& path = {}) const { connect_pair(a.get(), b.get(), path); }
    void link(const Path& of_a, const Path& of_b) const {
        connect(a.get(), {gid, b->qp_num}, of_a);
        connect(b.get(), {gid, a->qp_num}, of_b);
    }
    // It asks for two entries, and holds three.
    void use_small_cq() {
        Cq small = create_cq(context.get(), 2);
        a = create_qp(pd.get(), small.get(), IBV_QPT_RC, {256, 1, 1, 1});
        cq_a = std::move(small);
        link();
    }
    void link_datagrams() {
        use(IBV_QPT_UD);
        link();
        ah = create_ah(pd.get(), gid);
        request.opcode = IBV_WR_SEND;
        request.wr.ud = {ah.get(), b->qp_num, kQkey};
    }

    int modify(ibv_qp_state state, int mask) {
        attributes.qp_state = state;
        return ibv_modify_qp(a.get(), &attributes, mask);
    }
    void refuse_rtr(int mask = kToRtr) {
        must(modify(IBV_QPS_INIT, kToInit), "move to INIT");
        refused(modify(IBV_QPS_RTR, mask));
    }

    int post() {
        ibv_send_wr* bad = nullptr;
        return ibv_post_send(a.get(), &request, &bad);
    }
    void post(ibv_wr_opcode opcode, ibv_wc_status expected) {
        request.opcode = opcode;
        const uroce::Time start = uroce::Clock::now();
        must(post(), "post a send");
        completes(cq_a, expected);
        fmt::print("nanoseconds={}\n", (uroce::Clock::now() - start).count());
    }
    int receive(uint32_t length, uint32_t key, int pieces = 1) const {
        std::vector<ibv_sge> list(pieces, {address(remote), length, key});
        ibv_recv_wr wr{.wr_id = 7, .sg_list = list.data(), .num_sge = pieces};
        ibv_recv_wr* bad = nullptr;
        return ibv_post_recv(b.get(), &wr, &bad);
    }
    // Frames keep their order, so once a good datagram has come, the bad one has been judged.
    void send_and_await_verdict() {
        must(receive(kLength, remote->lkey), "post a receive");
        post(IBV_WR_SEND, IBV_WC_SUCCESS);
        request.wr.ud = {ah.get(), b->qp_num, kQkey};
        post(IBV_WR_SEND, IBV_WC_SUCCESS);
        completes(cq_b, IBV_WC_SUCCESS);
    }
    void replace_remote(ibv_pd* owner, int access) {
        remote = reg_mr(owner, memory + kLength, kLength, access);
        request.wr.rdma.rkey = remote->rkey;
    }
    ibv_qp* create(ibv_qp_cap capacity, ibv_cq* cq) const {
        ibv_qp_init_attr wanted{
            .send_cq = cq, .recv_cq = cq, .cap = capacity, .qp_type = IBV_QPT_RC};
        return ibv_create_qp(pd.get(), &wanted);
    }
    void await_event(ibv_event_type type) const {
        for (ibv_async_event event{.event_type = IBV_EVENT_SM_CHANGE}; event.event_type != type;) {
            must(ibv_get_async_event(context.get(), &event), "wait for an event");
            ibv_ack_async_event(&event);
        }
    }
    static uint64_t address(const Mr& mr) { return reinterpret_cast<uint64_t>(mr->addr); }

    char* memory = static_cast<char*>(
        ::mmap(nullptr, 2 * kLength, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    Context context = open_device();
    ibv_gid gid = query_gid(context.get(), 0);
    Pd pd = alloc_pd(context.get());
    Pd other_pd = alloc_pd(context.get());
    Cq cq_a = create_cq(context.get(), 64);
    Cq cq_b = create_cq(context.get(), 64);
    Mr local = reg_mr(pd.get(), memory, kLength);
    Mr remote = reg_mr(pd.get(), memory + kLength, kLength);
    Srq srq;
    Ah ah;
    Qp a, b;

    // What is right, for a mistake to spoil.
    ibv_qp_attr attributes{.path_mtu = IBV_MTU_1024,
                           .dest_qp_num = 1000,
                           .ah_attr = address_of(gid, {}),
                           .port_num = kPort};
    ibv_sge sge{address(local), 512, local->lkey};
    ibv_send_wr request{.sg_list = &sge,
                        .num_sge = 1,
                        .opcode = IBV_WR_RDMA_WRITE,
                        .send_flags = IBV_SEND_SIGNALED,
                        .wr = {.rdma = {address(remote), remote->rkey}}};
};

constexpr Path kImpatient{.timeout = 10, .retries = 2};

using Mistakes = std::map<std::string_view, void (*)(Scene&)>;

// clang-format off
Mistakes with_objects() {
    return {
        {"none", [](Scene& s) { s.link(); s.post(IBV_WR_RDMA_WRITE, IBV_WC_SUCCESS); }},
        {"remote-write-without-local", [](Scene& s) {
            refused(ibv_reg_mr(s.pd.get(), s.memory, 64, IBV_ACCESS_REMOTE_WRITE)); }},
        {"register-unmapped", [](Scene& s) {
            refused(ibv_reg_mr(s.pd.get(), reinterpret_cast<void*>(0x1000), 64, 0), EFAULT); }},
        {"register-read-only", [](Scene& s) {
            ::mprotect(s.memory, kLength, PROT_READ);
            refused(ibv_reg_mr(s.pd.get(), s.memory, 64, IBV_ACCESS_LOCAL_WRITE), EFAULT); }},
        {"empty-cq", [](Scene& s) { refused(ibv_create_cq(s.context.get(), 0, nullptr, nullptr, 0)); }},
        {"flood", [](Scene& s) {
            for (int i = 0; i < 1000; ++i) refused(ibv_create_cq(s.context.get(), 0, nullptr, nullptr, 0)); }},
        {"huge-cq", [](Scene& s) { refused(ibv_create_cq(s.context.get(), 1 << 30, nullptr, nullptr, 0)); }},
        {"huge-send-queue", [](Scene& s) { refused(s.create({1000000, 1, 1, 1}, s.cq_a.get())); }},
        {"huge-gather-list", [](Scene& s) { refused(s.create({1, 1, 1000, 1}, s.cq_a.get())); }},
        {"qp-without-cq", [](Scene& s) { refused(s.create({1, 1, 1, 1}, nullptr)); }},
        {"destroy-busy-cq", [](Scene& s) { refused(ibv_destroy_cq(s.cq_a.get()), EBUSY); }},
        {"destroy-busy-pd", [](Scene& s) { refused(ibv_dealloc_pd(s.pd.get()), EBUSY); }},
        {"port-zero", [](Scene& s) { ibv_port_attr port{}; refused(ibv_query_port(s.context.get(), 0, &port)); }},
        {"gid-past-the-table", [](Scene& s) { refused(ibv_query_gid(s.context.get(), kPort, 9999, &s.gid), -1); }},
        {"multicast-on-rc", [](Scene& s) {
            const ibv_gid group{{0xff, 0x0e, 1}};
            refused(ibv_attach_mcast(s.a.get(), &group, 0)); }},
        {"leak", [](Scene& s) { std::ignore = reg_mr(s.other_pd.release(), s.memory, 64).release(); }},
    };
}

Mistakes with_transitions() {
    return {
        {"skip-init", [](Scene& s) { refused(s.modify(IBV_QPS_RTR, kToRtr)); }},
        {"missing-attribute", [](Scene& s) { s.refuse_rtr(kToRtr & ~IBV_QP_MIN_RNR_TIMER); }},
        {"extra-attribute", [](Scene& s) { refused(s.modify(IBV_QPS_INIT, kToInit | IBV_QP_QKEY)); }},
        {"second-port", [](Scene& s) { s.attributes.port_num = 2; refused(s.modify(IBV_QPS_INIT, kToInit)); }},
        {"unknown-mtu", [](Scene& s) { s.attributes.path_mtu = ibv_mtu(7); s.refuse_rtr(); }},
        {"too-many-reads", [](Scene& s) { s.attributes.max_dest_rd_atomic = 255; s.refuse_rtr(); }},
        {"too-many-retries", [](Scene& s) { s.link({.retries = 10}); s.post(IBV_WR_RDMA_WRITE, IBV_WC_SUCCESS); }},
        {"no-grh", [](Scene& s) { s.attributes.ah_attr.is_global = 0; s.refuse_rtr(); }},
        {"empty-gid-entry", [](Scene& s) { s.attributes.ah_attr.grh.sgid_index = 9; s.refuse_rtr(); }},
        {"mixed-ip-versions", [](Scene& s) { s.attributes.ah_attr.grh.sgid_index = 1; s.refuse_rtr(); }},
    };
}

Mistakes with_posting() {
    return {
        {"send-before-rts", [](Scene& s) { must(s.post(), "post a send"); s.link(); completes(s.cq_a, IBV_WC_SUCCESS); }},
        {"receive-in-reset", [](Scene& s) {
            must(s.receive(512, s.remote->lkey), "post a receive");
            s.link(); s.post(IBV_WR_SEND, IBV_WC_SUCCESS); completes(s.cq_b, IBV_WC_SUCCESS); }},
        {"send-after-reset", [](Scene& s) {
            s.link(); must(s.modify(IBV_QPS_RESET, IBV_QP_STATE), "reset a QP"); refused(s.post()); }},
        {"unknown-opcode", [](Scene& s) { s.link(); s.request.opcode = ibv_wr_opcode(31); refused(s.post()); }},
        {"extended-opcode", [](Scene& s) { s.link(); s.request.opcode = IBV_WR_ATOMIC_WRITE; refused(s.post()); }},
        {"write-on-ud", [](Scene& s) { s.link_datagrams(); s.post(IBV_WR_RDMA_WRITE, IBV_WC_LOC_QP_OP_ERR); }},
        {"handle-of-other-pd", [](Scene& s) {
            s.link_datagrams(); s.ah = create_ah(s.other_pd.get(), s.gid); s.request.wr.ud.ah = s.ah.get();
            s.send_and_await_verdict(); }},
        {"spare-send-slots", [](Scene& s) {
            s.a = create_qp(s.pd.get(), s.cq_a.get(), IBV_QPT_RC, {3, 1, 1, 1}); s.link();
            for (int i = 0; i < 4; ++i) must(s.post(), "post a send");
            refused(s.post(), ENOMEM); }},
        {"spare-receive-slots", [](Scene& s) {
            s.b = create_qp(s.pd.get(), s.cq_b.get(), IBV_QPT_RC, {1, 1, 1, 1}); s.link();
            for (int i = 0; i < 4; ++i) must(s.receive(8, s.remote->lkey), "post a receive");
            refused(s.receive(8, s.remote->lkey), ENOMEM); }},
        {"spare-srq-slots", [](Scene& s) {
            s.srq = create_srq(s.pd.get(), 4);
            ibv_recv_wr wr{}; ibv_recv_wr* bad = nullptr;
            for (int i = 0; i < 7; ++i) must(ibv_post_srq_recv(s.srq.get(), &wr, &bad), "post a receive");
            refused(ibv_post_srq_recv(s.srq.get(), &wr, &bad), ENOMEM); }},
        {"spare-cq-entries", [](Scene& s) {
            s.use_small_cq(); s.request.opcode = IBV_WR_SEND; s.sge.length = 8;
            for (int i = 0; i < 3; ++i) must(s.post(), "post a send");
            must(s.modify(IBV_QPS_ERR, IBV_QP_STATE), "flush a QP");
            for (int i = 0; i < 3; ++i) completes(s.cq_a, IBV_WC_WR_FLUSH_ERR); }},
        {"spare-inline-bytes", [](Scene& s) {
            s.a = create_qp(s.pd.get(), s.cq_a.get(), IBV_QPT_RC, {1, 1, 1, 1, 0}); s.link();
            s.sge.length = 60; s.request.send_flags |= IBV_SEND_INLINE; s.post(IBV_WR_RDMA_WRITE, IBV_WC_SUCCESS); }},
        {"too-many-sges", [](Scene& s) {
            std::vector list(20, s.sge);
            s.link(); s.request.sg_list = list.data(); s.request.num_sge = 20; refused(s.post()); }},
        {"too-much-inline", [](Scene& s) {
            s.link(); s.sge.length = 5000; s.request.send_flags |= IBV_SEND_INLINE; refused(s.post()); }},
        {"read-on-uc", [](Scene& s) {
            s.use(IBV_QPT_UC); s.link(); s.post(IBV_WR_RDMA_READ, IBV_WC_LOC_QP_OP_ERR); }},
        {"never-signaled", [](Scene& s) {
            s.link(); s.request.send_flags = 0;
            for (int i = 0; i < 16; ++i) must(s.post(), "post a send");
            refused(s.post(), ENOMEM); }},
        {"too-many-receive-sges", [](Scene& s) { s.link(); refused(s.receive(8, s.remote->lkey, 20)); }},
        {"receive-beside-srq", [](Scene& s) {
            s.srq = create_srq(s.pd.get(), 4);
            s.b = create_qp(s.pd.get(), s.cq_b.get(), IBV_QPT_RC, {1, 0, 1, 0}, s.srq.get());
            s.link(); refused(s.receive(8, s.remote->lkey)); }},
        {"no-address-handle", [](Scene& s) { s.link_datagrams(); s.request.wr.ud.ah = nullptr; refused(s.post()); }},
        {"cq-overrun", [](Scene& s) {
            s.use_small_cq();
            for (int i = 0; i < 4; ++i) must(s.post(), "post a send");
            s.await_event(IBV_EVENT_CQ_ERR); }},
    };
}

Mistakes with_memory() {
    return {
        {"wrong-lkey", [](Scene& s) { s.link(); s.sge.lkey = 0xbad00; s.post(IBV_WR_SEND, IBV_WC_LOC_PROT_ERR); }},
        {"gather-past-the-end", [](Scene& s) {
            s.link(); s.sge.length = kLength + 5; s.post(IBV_WR_RDMA_WRITE, IBV_WC_LOC_PROT_ERR); }},
        {"read-into-read-only", [](Scene& s) {
            s.link(); s.local = reg_mr(s.pd.get(), s.memory, kLength, 0); s.sge.lkey = s.local->lkey;
            s.post(IBV_WR_RDMA_READ, IBV_WC_LOC_PROT_ERR); }},
        {"wrong-rkey", [](Scene& s) {
            s.link(); s.request.wr.rdma.rkey = 0xbad00; s.post(IBV_WR_RDMA_WRITE, IBV_WC_REM_ACCESS_ERR); }},
        {"write-past-the-end", [](Scene& s) {
            s.link(); s.request.wr.rdma.remote_addr += kLength - 500;
            s.post(IBV_WR_RDMA_WRITE, IBV_WC_REM_ACCESS_ERR); }},
        {"read-before-the-start", [](Scene& s) {
            s.link(); s.request.wr.rdma.remote_addr -= 3; s.post(IBV_WR_RDMA_READ, IBV_WC_REM_ACCESS_ERR); }},
        {"region-lacks-right", [](Scene& s) {
            s.link(); s.replace_remote(s.pd.get(), IBV_ACCESS_REMOTE_READ);
            s.post(IBV_WR_RDMA_WRITE, IBV_WC_REM_ACCESS_ERR); }},
        {"region-of-other-pd", [](Scene& s) {
            s.link(); s.replace_remote(s.other_pd.get(), kAllAccess);
            s.post(IBV_WR_RDMA_WRITE, IBV_WC_REM_ACCESS_ERR); }},
        {"misaligned-atomic", [](Scene& s) {
            s.link(); s.sge.length = 8; s.request.wr.atomic = {Scene::address(s.remote) + 4, 1, 0, s.remote->rkey};
            s.post(IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WC_REM_INV_REQ_ERR); }},
        {"short-atomic", [](Scene& s) {
            s.link(); s.sge.length = 4; s.request.wr.atomic = {Scene::address(s.remote), 1, 0, s.remote->rkey};
            s.post(IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WC_SUCCESS); }},
        {"atomic-without-result", [](Scene& s) {
            s.link(); s.sge.length = 0; s.request.wr.atomic = {Scene::address(s.remote), 1, 0, s.remote->rkey};
            s.post(IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WC_LOC_LEN_ERR); }},
        {"immediate-with-wrong-rkey", [](Scene& s) {
            s.link(); s.receive(8, s.remote->lkey); s.request.wr.rdma.rkey = 0xbad00;
            s.post(IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WC_REM_ACCESS_ERR); completes(s.cq_b, IBV_WC_LOC_ACCESS_ERR); }},
        {"empty-bind", [](Scene& s) {
            s.link(); s.replace_remote(s.pd.get(), kAllAccess | IBV_ACCESS_MW_BIND);
            ibv_mw* window = must(ibv_alloc_mw(s.pd.get(), IBV_MW_TYPE_2), "allocate a window");
            s.request.bind_mw = {window, ibv_inc_rkey(window->rkey), {s.remote.get(), Scene::address(s.remote), 0}};
            s.post(IBV_WR_BIND_MW, IBV_WC_MW_BIND_ERR); ibv_dealloc_mw(window); }},
        {"short-receive", [](Scene& s) {
            s.link(); s.receive(100, s.remote->lkey); s.post(IBV_WR_SEND, IBV_WC_REM_INV_REQ_ERR);
            completes(s.cq_b, IBV_WC_LOC_LEN_ERR); }},
        {"wrong-receive-lkey", [](Scene& s) {
            s.link(); s.receive(512, 0xbad00); s.post(IBV_WR_SEND, IBV_WC_REM_OP_ERR);
            completes(s.cq_b, IBV_WC_LOC_PROT_ERR); }},
    };
}

Mistakes with_the_other_end() {
    return {
        {"qp-lacks-right", [](Scene& s) {
            s.link({.access = IBV_ACCESS_REMOTE_WRITE}); s.post(IBV_WR_RDMA_READ, IBV_WC_REM_INV_REQ_ERR); }},
        {"no-receive", [](Scene& s) { s.link({.rnr_retries = 1}); s.post(IBV_WR_SEND, IBV_WC_RNR_RETRY_EXC_ERR); }},
        {"different-mtus", [](Scene& s) {
            s.link({.mtu = IBV_MTU_2048}, {}); s.sge.length = 4096; s.post(IBV_WR_RDMA_WRITE, IBV_WC_REM_INV_REQ_ERR); }},
        {"different-psns", [](Scene& s) {
            Path path = kImpatient; path.psn = 500;
            s.link(path, {}); s.post(IBV_WR_RDMA_WRITE, IBV_WC_RETRY_EXC_ERR); }},
        {"peer-not-ready", [](Scene& s) {
            connect(s.a.get(), {s.gid, s.b->qp_num}, kImpatient); s.post(IBV_WR_RDMA_WRITE, IBV_WC_RETRY_EXC_ERR); }},
        {"wrong-qp-number", [](Scene& s) {
            connect(s.a.get(), {s.gid, 999999}, kImpatient); s.post(IBV_WR_RDMA_WRITE, IBV_WC_RETRY_EXC_ERR); }},
        {"different-gids", [](Scene& s) {
            connect(s.a.get(), {s.gid, s.b->qp_num}, kImpatient);
            connect(s.b.get(), {query_gid(s.context.get(), 1), s.a->qp_num}, {.gid_index = 1});
            s.post(IBV_WR_RDMA_WRITE, IBV_WC_RETRY_EXC_ERR); }},
        {"different-types", [](Scene& s) {
            s.b = create_qp(s.pd.get(), s.cq_b.get(), IBV_QPT_UC);
            s.link(kImpatient); s.post(IBV_WR_RDMA_WRITE, IBV_WC_RETRY_EXC_ERR); }},
        {"huge-datagram", [](Scene& s) { s.link_datagrams(); s.sge.length = 5000; s.post(IBV_WR_SEND, IBV_WC_LOC_LEN_ERR); }},
        {"no-room-for-grh", [](Scene& s) {
            s.link_datagrams(); s.receive(512, s.remote->lkey); s.post(IBV_WR_SEND, IBV_WC_SUCCESS);
            completes(s.cq_b, IBV_WC_LOC_LEN_ERR); }},
        {"wrong-qkey", [](Scene& s) { s.link_datagrams(); s.request.wr.ud.remote_qkey = 0x1234; s.send_and_await_verdict(); }},
        // For a link that drops everything: three tries of 4.096 us * 2^16 each.
        {"dead-link", [](Scene& s) {
            s.link({.timeout = 16, .retries = 2}); s.post(IBV_WR_RDMA_WRITE, IBV_WC_RETRY_EXC_ERR); }},
    };
}
// clang-format on

}  // namespace

int main(int argc, char** argv) try {
    Mistakes mistakes;
    for (const auto& group :
         {with_objects, with_transitions, with_posting, with_memory, with_the_other_end})
        mistakes.merge(group());
    if (argc != 2 || !mistakes.contains(argv[1])) fail(EINVAL, "name one mistake");
    Scene scene;
    mistakes[argv[1]](scene);
    fmt::print("a={} b={} lkey={:#x} rkey={:#x} local={:#x} remote={:#x}\n", scene.a->qp_num,
               scene.b->qp_num, scene.local->lkey, scene.remote->rkey, Scene::address(scene.local),
               Scene::address(scene.remote));
    return EXIT_SUCCESS;
} catch (const std::exception& error) {
    std::fprintf(stderr, "verbs-mistakes: %s\n", error.what());
    return EXIT_FAILURE;
}
