// Ordinary events in the life of a process.
#include <fcntl.h>
#include <grp.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <csignal>

#include "rig.hpp"

namespace guest_check {
namespace {

// What a program has set up before the event.
struct Running {
    void require_unharmed() {
        require_live_at(region.get(), block, block);
        require_working(nic.pd);
        require_working(Nic().pd);
        unmap(block, kSize);
        require_lost(region.get(), block);
    }

    Nic nic;
    uint8_t* block = map(kSize);
    Mr region = reg_mr(nic.pd, block, kSize);
};

void open_after(void (*event)()) {
    event();
    Running().require_unharmed();
}

void open_before(void (*event)()) {
    Running running;
    event();
    running.require_unharmed();
}

void become_non_dumpable() { check(::prctl(PR_SET_DUMPABLE, 0), "become non-dumpable"); }

// The test's daemon is not the default one, which a program would look for otherwise.
void clear_environment() {
    must(::clearenv(), "clear the environment");
    check(::access("/sys/class/infiniband/uroce0", F_OK), "find the device in sysfs");
    const Fd channel(check(::open("/dev/infiniband/rdma_cm", O_RDWR), "open an event channel"));
}

// The test's daemon serves group 100.
void drop_privileges() {
    check(::setgroups(0, nullptr), "leave the groups");
    check(::setgid(100), "change the group");
    check(::setuid(1234), "change the user");
}

void main_thread_exits(bool opens_first) {
    const auto running = opens_first ? std::make_shared<Running>() : nullptr;
    std::thread([running] {
        await_thread_state(::getpid(), 'Z');
        (running ? running : std::make_shared<Running>())->require_unharmed();
        say("done");
    }).detach();
    // pthread_exit would unwind through the catch in cases::run, which is of no interest here.
    ::syscall(SYS_exit, 0);
}

// With half of Linux's default limit.
void lock_future_memory() {
    const rlimit limit{4 << 20, 4 << 20};
    check(::setrlimit(RLIMIT_MEMLOCK, &limit), "limit locked memory");
    check(::mlockall(MCL_FUTURE), "lock memory");
}

void on_a_small_stack() {
    on_stack_of(std::max<size_t>(16 << 10, PTHREAD_STACK_MIN), [] {
        Running().require_unharmed();
        const Nic nic;
        const Fd file = memory_file(kSize);
        uint8_t* shared = map(kSize, MAP_SHARED, file.get());
        require_live_at(reg_mr(nic.pd, shared, kSize).get(), shared, shared);
        REQUIRE(!ibv_create_cq(nic.context, -1, nullptr, nullptr, 0));
    });
}

// Closes every descriptor, and gives the numbers that the shims use to one end of a socket pair,
// which has a byte to read. A socket takes whatever is written or sent to it.
class Squatter {
public:
    Squatter() {
        ::closefrom(kFirst);
        int ends[2];
        check(::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends), "make sockets");
        check(::dup2(ends[1], kPeer), "move a descriptor");
        for (int each = kFirst + 1; each < kPeer; ++each) check(::dup2(kFirst, each), "duplicate");
        REQUIRE(::write(kPeer, "x", 1) == 1);
    }

    void require_untouched() const {
        for (int each = kFirst; each < kPeer; ++each) {
            char bytes[2];
            REQUIRE(::recv(each, bytes, sizeof bytes, MSG_PEEK) == 1);
        }
        char byte = 0;
        REQUIRE(::read(kPeer, &byte, 1) == -1 && errno == EAGAIN);
    }

private:
    static constexpr int kFirst = 3, kPeer = 300;
};

void descriptors_closed_before_opening() {
    const Squatter squatter;
    Running().require_unharmed();
    squatter.require_untouched();
}

// On Linux the queues' mappings keep the context alive, and only commands need its descriptor.
void descriptors_closed_after_opening() {
    const Nic nic;
    const Link link(nic.pd);
    Buffer source(nic.pd, 1);
    const Buffer inbox(nic.pd, 2);
    uint8_t* block = map(kSize);
    const Mr region = reg_mr(nic.pd, block, kSize);
    const Squatter squatter;
    for (const uint32_t size : kSizes) {
        // Long enough for the worker to fall asleep.
        std::this_thread::sleep_for(20ms);
        fill(source.bytes.data(), pattern(size));
        expect_message(link.server.qp, inbox.sge());
        link.send(source.sge(size));
        REQUIRE(holds(inbox.bytes.data(), pattern(size, size)));
    }
    unmap(block, kSize);
    reuse(block);
    REQUIRE(perform(link.client.qp, request(IBV_WR_RDMA_WRITE, {number(block), region->rkey}),
                    source.sge()) == IBV_WC_SUCCESS);
    REQUIRE(is_as_reused(block));
    // It may fail.
    const Pd pd(ibv_alloc_pd(nic.context));
    REQUIRE(succeeds(in_child([&] { squatter.require_untouched(); })));
    Running().require_unharmed();
    squatter.require_untouched();
    // Closing the device would close the numbers that it once had, on Linux too.
    ::_exit(0);
}

// As a server does: the process that goes on is a child, with a session of its own.
void daemonizes() {
    require_working(Nic().pd);
    check(::daemon(0, 1), "daemonize");
    ::closefrom(3);
    Running().require_unharmed();
    say("done");
}

void daemonizes_after_registering() {
    const Nic nic;
    const Fd file = memory_file(kSize);
    uint8_t* shared = map(kSize, MAP_SHARED, file.get());
    const Mr region = reg_mr(nic.pd, shared, kSize);
    const pid_t parent = ::getpid();
    check(::daemon(0, 1), "daemonize");
    while (::getppid() == parent) std::this_thread::sleep_for(1ms);
    require_live_at(region.get(), shared, shared);
    say("done");
}

void makes_commands_non_blocking() {
    Running running;
    check(::fcntl(running.nic.context->cmd_fd, F_SETFL, O_NONBLOCK), "set a flag");
    running.require_unharmed();
}

// The new root has no /proc.
void registers_after_chroot() {
    const Nic nic;
    check(::chroot("/usr"), "change the root");
    uint8_t* block = map(kSize);
    const Mr region = reg_mr(nic.pd, block, kSize);
    require_live_at(region.get(), block, block);
    check(::madvise(block, kSize, MADV_DONTNEED), "discard");
    require_lost(region.get(), block);
}

std::vector<Fd> take_all_descriptors() {
    const rlimit limit{64, 64};
    check(::setrlimit(RLIMIT_NOFILE, &limit), "limit the descriptors");
    std::vector<Fd> all;
    while (all.emplace_back(::dup(STDERR_FILENO))) continue;
    return all;
}

void registers_at_descriptor_limit() {
    const Nic nic;
    uint8_t* block = map(kSize, MAP_SHARED | MAP_ANONYMOUS);
    std::vector<Fd> all = take_all_descriptors();
    const Mr region = reg_mr(nic.pd, block, kSize);
    all.clear();
    protect(block, kSize, PROT_READ);
    REQUIRE(holds(block, require_live(region.get(), block, Bytes(kSize))));
}

// Large queues need a descriptor for a moment. The verbs may fail, but must leave no trace.
void queues_grow_at_descriptor_limit() {
    constexpr uint32_t kHuge = 1 << 19;
    const Nic nic;
    Pd pd(must(ibv_alloc_pd(nic.context), "allocate a PD"));
    Cq cq = create_cq(nic.context, 16);
    ibv_srq_init_attr small{.attr = {16, 1}}, huge{.attr = {kHuge, 1}};
    const Srq srq(must(ibv_create_srq(nic.pd, &small), "create an SRQ"));
    const End client(nic.pd, IBV_QPT_RC, nullptr), server(nic.pd, IBV_QPT_RC, srq.get());
    connect_pair(client.qp, server.qp);
    Buffer buffer(nic.pd, 1);
    {
        const std::vector<Fd> all = take_all_descriptors();
        ibv_qp_init_attr wide{nullptr, cq.get(), cq.get(), nullptr, {16384, 1, 30, 1}, IBV_QPT_RC};
        const Qp qp(ibv_create_qp(pd.get(), &wide));
        const Srq other(ibv_create_srq(pd.get(), &huge));
        ibv_resize_cq(server.cq, kHuge);
        ibv_modify_srq(srq.get(), &huge.attr, IBV_SRQ_MAX_WR);
    }
    must(ibv_destroy_cq(cq.release()), "destroy a CQ");
    must(ibv_dealloc_pd(pd.release()), "free a PD");
    ibv_sge sge = buffer.sge();
    ibv_recv_wr receive{7, nullptr, &sge, 1}, *refused = nullptr;
    must(ibv_post_srq_recv(srq.get(), &receive, &refused), "post a receive");
    REQUIRE(perform(client.qp, request(IBV_WR_SEND)) == IBV_WC_SUCCESS);
    REQUIRE(next_success(server.cq).wr_id == 7);
}

// On Linux the device's descriptor gets one of their numbers, and refuses such writes.
void writes_to_closed_streams() {
    const Fd errors(check(::dup(STDERR_FILENO), "keep a stream"));
    for (const int stream : {0, 1, 2}) ::close(stream);
    Running running;
    for (const int stream : {0, 1, 2}) ::dprintf(stream, "a line that nobody reads\n");
    check(::dup2(errors.get(), STDERR_FILENO), "restore a stream");
    running.require_unharmed();
}

// It counts on the numbers that open gives, and frees its buffer on the way.
void reopens_standard_streams() {
    const Nic nic;
    const Mr region = reg_mr(nic.pd, map(kSize), kSize);
    ::closefrom(0);
    unmap(region->addr, kSize);
    for (const int stream : {0, 1, 2}) REQUIRE(::open("/dev/null", O_RDWR) == stream);
    ::_exit(0);
}

// Many programs clean up in their handler for SIGINT, which may come in the middle of any verb.
void verbs_in_a_signal_handler() {
    static const Nic nic;
    static std::atomic<int> answers = 0;
    const auto query = [](int /*signal*/) {
        ibv_port_attr port{};
        answers += ibv_query_port(nic.context, 1, &port) == 0;
    };
    REQUIRE(std::signal(SIGINT, query) != SIG_ERR);
    Background interrupter([target = ::pthread_self()] {
        ::pthread_kill(target, SIGINT);
        std::this_thread::sleep_for(500us);
    });
    for (int round = 1; round <= 2000; ++round) query(0);
    interrupter.finish();
    REQUIRE(answers > 2000);
}

}  // namespace

Table process_life_cases() {
    return {
        {"non-dumpable-then-open", [] { open_after(become_non_dumpable); }},
        {"open-then-non-dumpable", [] { open_before(become_non_dumpable); }},
        {"clearenv-then-open", [] { open_after(clear_environment); }},
        {"mlockall-then-open", [] { open_after(lock_future_memory); }},
        {"setuid-then-open", [] { open_after(drop_privileges); }},
        {"open-then-setuid", [] { open_before(drop_privileges); }},
        {"main-exits-then-open", [] { main_thread_exits(false); }},
        {"open-then-main-exits", [] { main_thread_exits(true); }},
        {"close-all-then-open", descriptors_closed_before_opening},
        {"open-then-close-all", descriptors_closed_after_opening},
        {"open-then-chroot", registers_after_chroot},
        {"open-then-descriptor-limit", registers_at_descriptor_limit},
        {"queues-at-descriptor-limit", queues_grow_at_descriptor_limit},
        {"closed-streams", writes_to_closed_streams},
        {"reopened-streams", reopens_standard_streams},
        {"verbs-in-handler", verbs_in_a_signal_handler},
        {"non-blocking-commands", makes_commands_non_blocking},
        {"daemonize", daemonizes},
        {"register-then-daemonize", daemonizes_after_registering},
        {"small-stack", on_a_small_stack},
    };
}

}  // namespace guest_check
