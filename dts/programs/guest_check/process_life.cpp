// Ordinary events in the life of a process.
#include <grp.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>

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

// Closes every descriptor, and gives the low numbers to one end of a socket pair, which has a
// byte to read. A socket takes whatever is written or sent to it.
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
    static constexpr int kFirst = 3, kPeer = 200;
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

void registers_at_descriptor_limit() {
    const Nic nic;
    uint8_t* block = map(kSize, MAP_SHARED | MAP_ANONYMOUS);
    const rlimit limit{64, 64};
    check(::setrlimit(RLIMIT_NOFILE, &limit), "limit the descriptors");
    std::vector<Fd> all;
    while (all.emplace_back(::dup(STDERR_FILENO))) continue;
    const Mr region = reg_mr(nic.pd, block, kSize);
    all.clear();
    protect(block, kSize, PROT_READ);
    REQUIRE(holds(block, require_live(region.get(), block, Bytes(kSize))));
}

}  // namespace

Table process_life_cases() {
    return {
        {"non-dumpable-then-open", [] { open_after(become_non_dumpable); }},
        {"open-then-non-dumpable", [] { open_before(become_non_dumpable); }},
        {"setuid-then-open", [] { open_after(drop_privileges); }},
        {"open-then-setuid", [] { open_before(drop_privileges); }},
        {"main-exits-then-open", [] { main_thread_exits(false); }},
        {"open-then-main-exits", [] { main_thread_exits(true); }},
        {"close-all-then-open", descriptors_closed_before_opening},
        {"open-then-close-all", descriptors_closed_after_opening},
        {"open-then-chroot", registers_after_chroot},
        {"open-then-descriptor-limit", registers_at_descriptor_limit},
        {"daemonize", daemonizes},
        {"small-stack", on_a_small_stack},
    };
}

}  // namespace guest_check
