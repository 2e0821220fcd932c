// verbs-stress SEED STEPS: threads call random verbs on shared objects, while others fork,
// allocate, remap and repin. Every byte is checked. The seed fixes what each thread does, but not
// how the threads interleave.
#include <fcntl.h>

#include <array>
#include <atomic>
#include <functional>
#include <mutex>
#include <random>
#include <thread>

#include "pages.hpp"
#include "verbs_features/fixture.hpp"

namespace {

using namespace cases;
using namespace features;
using namespace pages;
using namespace std::chrono_literals;
using uroce::check;

constexpr int kUsers = 4;
constexpr uint32_t kLargest = 40 * kPage;

// GCC's sanitizers can leave their allocators locked in the child of a process with threads.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool kChildMayAllocate = false;
#else
constexpr bool kChildMayAllocate = true;
#endif

class Dice {
public:
    Dice(uint32_t seed, uint32_t thread) : engine_(uint64_t{seed} << 8 | thread) {}
    uint32_t any() { return engine_(); }
    uint32_t below(size_t limit) { return engine_() % limit; }
    // Small sizes are as likely as large ones.
    uint32_t size() { return 1 + below(std::array{64U, 512U, kSize, kLargest}[below(4)]); }
    template <class Items>
    auto& pick(Items& items) {
        return items[below(std::size(items))];
    }

private:
    std::mt19937_64 engine_;
};

bool holds(const uint8_t* at, const Bytes& bytes) {
    return std::memcmp(at, bytes.data(), bytes.size()) == 0;
}

// Registered bytes of a random kind of memory, between guard bytes.
class Block {
public:
    enum Kind { heap, private_pages, shared_pages, kinds };

    Block(ibv_pd* pd, Dice& dice, uint32_t size) : Block(pd, dice, size, Kind(dice.below(kinds))) {}
    Block(ibv_pd* pd, Dice& dice, uint32_t size, Kind kind)
        : kind_(kind),
          size_(size),
          offset_(8 * dice.below(1024)),
          expected_(pattern(dice.any(), offset_ + size + dice.below(kSize))),
          base_(allocate()) {
        std::ranges::copy(expected_, base_);
        region_ = reg_mr(pd, base_ + offset_, size);
    }
    Block(const Block&) = delete;
    // Programs free their memory both before and after they deregister it.
    ~Block() {
        if (size_ % 2) region_.reset();
        kind_ == heap ? std::free(base_) : void(::munmap(base_, expected_.size()));
    }

    ibv_sge sge() const { return sge_of(region_.get(), region_->addr, size_); }
    Remote remote() const { return {number(region_->addr), region_->rkey}; }
    Bytes contents() const { return {base_ + offset_, base_ + offset_ + size_}; }
    void fill(const Bytes& bytes) {
        std::ranges::copy(bytes, base_ + offset_);
        std::ranges::copy(bytes, &expected_[offset_]);
    }

    // Does something that pinned pages don't notice.
    void disturb(Dice& dice) {
        if (kind_ == heap) return;
        if (dice.below(3) == 0) base_ = move_away(base_, expected_.size());
        if (dice.below(3) == 0) protect(base_, expected_.size(), PROT_READ);
    }
    // Other pages take the place of the registered ones.
    void replace_pages() { std::ranges::copy(expected_, map_over(base_, expected_.size())); }

    // Nothing has changed but that `arrived` is at the start.
    void require_only(const Bytes& arrived = {}) {
        std::ranges::copy(arrived, &expected_[offset_]);
        REQUIRE(holds(base_, expected_));
    }

private:
    uint8_t* allocate() const {
        const size_t total = expected_.size();
        if (kind_ == heap) return static_cast<uint8_t*>(std::malloc(total));
        return kind_ == private_pages ? map(total)
                                      : map(total, MAP_SHARED, memory_file(total).get());
    }

    Kind kind_;
    uint32_t size_;
    size_t offset_;
    Bytes expected_;
    uint8_t* base_;
    Mr region_;
};

// A work request's id points to one. Whichever thread polls the completion fills it in.
class Ticket {
public:
    uint64_t issue() {
        state_ = issued;
        return number(this);
    }
    static void redeem(const ibv_wc& completion) {
        auto& ticket = *reinterpret_cast<Ticket*>(completion.wr_id);
        REQUIRE(ticket.state_ == issued);
        ticket.completion_ = completion;
        ticket.state_ = redeemed;
    }
    const ibv_wc* completion() const { return state_ == redeemed ? &completion_ : nullptr; }

private:
    enum State { blank, issued, redeemed };
    std::atomic<State> state_ = blank;
    ibv_wc completion_{};
};

struct Connection {
    Qp client;
    Qp server;
};

// What all the threads use.
struct Shared {
    Shared() {
        check(::fcntl(channel->fd, F_SETFL, O_NONBLOCK), "make a channel non-blocking");
        for (Cq& cq : cqs) {
            ibv_cq_init_attr_ex attributes{
                .cqe = 256,
                .channel = channel.get(),
                .wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM};
            cq.reset(
                ibv_cq_ex_to_cq(must(ibv_create_cq_ex(nic.context, &attributes), "create a CQ")));
        }
        for (size_t slot = 0; slot < connections.size(); ++slot) reconnect(slot);
    }

    // The old connection goes when its last user is done.
    void reconnect(size_t slot) {
        const ibv_qp_cap capacity{4 * kUsers, 4 * kUsers, 1, 1, 64};
        auto fresh = std::make_shared<Connection>(
            create_qp(nic.pd, cqs[slot % 2].get(), IBV_QPT_RC, capacity),
            create_qp(nic.pd, cqs[slot / 2 % 2].get(), IBV_QPT_RC, capacity,
                      slot < kOnSrq ? srq.get() : nullptr));
        connect_pair(fresh->client.get(), fresh->server.get(), {.timeout = 20, .rnr_timer = 1});
        const std::lock_guard lock(mutex);
        connections[slot].swap(fresh);
    }
    std::shared_ptr<Connection> any_connection(Dice& dice) {
        const std::lock_guard lock(mutex);
        return dice.pick(connections);
    }

    // The first connections share the SRQ. They stay, as one may hold any thread's completion.
    static constexpr size_t kOnSrq = 2;

    Nic nic;
    Channel channel = create_channel(nic.context);
    std::array<Cq, 2> cqs;
    Srq srq = create_srq(nic.pd, 4 * kUsers);
    uint64_t counter = 0;
    Mr counter_region = reg_mr(nic.pd, &counter, sizeof counter);
    std::mutex mutex;
    std::array<std::shared_ptr<Connection>, 5> connections;
    // Under the mutex: what the atomics found in the counter.
    std::vector<uint64_t> fetched;
};

// One thread that calls verbs.
class User {
public:
    User(Shared& shared, Dice& dice) : shared_(shared), pd_(shared.nic.pd), dice_(dice) {}

    void step() {
        static constexpr std::array kSteps{&User::write,
                                           &User::read,
                                           &User::send,
                                           &User::send,
                                           &User::add,
                                           &User::write_late,
                                           &User::reconnect,
                                           &User::take_events,
                                           &User::make_objects,
                                           &User::query,
                                           &User::use_another_context};
        connection_ = shared_.any_connection(dice_);
        (this->*dice_.pick(kSteps))();
    }

private:
    void write() { copy(IBV_WR_RDMA_WRITE); }
    void read() { copy(IBV_WR_RDMA_READ); }
    void copy(ibv_wr_opcode opcode) {
        const uint32_t size = dice_.size();
        Block from(pd_, dice_, size), to(pd_, dice_, size);
        const bool reads = opcode == IBV_WR_RDMA_READ;
        start(request(opcode, (reads ? from : to).remote()), (reads ? to : from).sge());
        from.disturb(dice_);
        to.disturb(dice_);
        await(sent_);
        from.require_only();
        to.require_only(from.contents());
    }

    // The receive may get another thread's message, so the immediate says what that holds.
    void send() {
        const uint32_t size = dice_.size();
        Block from(pd_, dice_, size), to(pd_, dice_, kLargest);
        ibv_send_wr wr = request(IBV_WR_SEND_WITH_IMM);
        wr.imm_data = dice_.any();
        if (dice_.below(2) && size <= 64) wr.send_flags |= IBV_SEND_INLINE;
        from.fill(pattern(wr.imm_data, size));
        expect_message(connection_->server.get(), to.sge(), received_.issue());
        start(wr, from.sge());
        to.disturb(dice_);
        await(sent_);
        const ibv_wc arrival = await(received_);
        from.require_only();
        to.require_only(pattern(arrival.imm_data, arrival.byte_len));
    }

    void add() {
        Block result(pd_, dice_, sizeof(uint64_t));
        start(request(IBV_WR_ATOMIC_FETCH_AND_ADD,
                      {number(&shared_.counter), shared_.counter_region->rkey}),
              result.sge());
        result.disturb(dice_);
        await(sent_);
        const Bytes word = result.contents();
        result.require_only(word);
        const std::lock_guard lock(shared_.mutex);
        std::memcpy(&shared_.fetched.emplace_back(), word.data(), word.size());
    }

    void write_late() {
        const uint32_t size = dice_.size();
        Block from(pd_, dice_, size), to(pd_, dice_, size, Block::private_pages);
        to.replace_pages();
        start(request(IBV_WR_RDMA_WRITE, to.remote()), from.sge());
        await(sent_);
        to.require_only();
    }

    void reconnect() {
        shared_.reconnect(Shared::kOnSrq +
                          dice_.below(shared_.connections.size() - Shared::kOnSrq));
    }

    void take_events() {
        must(ibv_req_notify_cq(dice_.pick(shared_.cqs).get(), 0), "arm a CQ");
        ibv_cq* cq = nullptr;
        for (void* context = nullptr;
             ibv_get_cq_event(shared_.channel.get(), &cq, &context) == 0;) {
            REQUIRE(cq == shared_.cqs[0].get() || cq == shared_.cqs[1].get());
            ibv_ack_cq_events(cq, 1);
        }
        REQUIRE(errno == EAGAIN);
    }

    void make_objects() {
        ibv_context* context = shared_.nic.context;
        const Pd pd = alloc_pd(context);
        const Cq cq = create_cq(context, 1 + dice_.below(4096), shared_.channel.get());
        must(ibv_resize_cq(cq.get(), 1 + dice_.below(4096)), "resize a CQ");
        const Srq srq = create_srq(pd.get(), 1 + dice_.below(256));
        const Ah ah = create_ah(pd_, query_gid(context, 0));
        const Qp qp = create_qp(pd.get(), dice_.pick(shared_.cqs).get(), IBV_QPT_UD);
        connect(qp.get(), {});
        must(ibv_dealloc_mw(must(ibv_alloc_mw(pd_, IBV_MW_TYPE_1), "allocate a window")),
             "free a window");
    }

    void query() {
        REQUIRE(attributes_of(connection_->client.get()).qp_state == IBV_QPS_RTS);
        REQUIRE(query_port(shared_.nic.context).state == IBV_PORT_ACTIVE);
        ibv_srq_attr attributes{};
        must(ibv_query_srq(shared_.srq.get(), &attributes), "query an SRQ");
        REQUIRE(attributes.max_wr >= 4 * kUsers && !has_event(shared_.nic.context));
    }

    void use_another_context() {
        const Nic nic;
        const uint32_t size = dice_.size();
        Block from(nic.pd, dice_, size), to(nic.pd, dice_, size);
        to.disturb(dice_);
        REQUIRE(perform(Link(nic.pd).client.qp, request(IBV_WR_RDMA_WRITE, to.remote()),
                        from.sge()) == IBV_WC_SUCCESS);
        to.require_only(from.contents());
    }

    void start(ibv_send_wr wr, ibv_sge sge) {
        wr.wr_id = sent_.issue();
        post(connection_->client.get(), wr, sge);
    }

    ibv_wc await(const Ticket& ticket) {
        const uroce::Time deadline = uroce::Clock::now() + 60s;
        for (size_t round = 0; !ticket.completion(); ++round) {
            REQUIRE(uroce::Clock::now() < deadline);
            ibv_cq* cq = shared_.cqs[round % 2].get();
            round / 2 % 2 ? poll_plainly(cq) : poll_in_place(reinterpret_cast<ibv_cq_ex*>(cq));
            std::this_thread::yield();
        }
        return *ticket.completion();
    }

    static void redeem(const ibv_wc& completion) {
        if (completion.status != IBV_WC_SUCCESS)
            uroce::fail(EPROTO, "a completion says: {}", ibv_wc_status_str(completion.status));
        Ticket::redeem(completion);
    }

    static void poll_plainly(ibv_cq* cq) {
        std::array<ibv_wc, 3> batch{};
        const size_t count = check(ibv_poll_cq(cq, batch.size(), batch.data()), "poll a CQ");
        std::ranges::for_each(std::span(batch).first(count), redeem);
    }

    static void poll_in_place(ibv_cq_ex* cq) {
        ibv_poll_cq_attr options{};
        if (ibv_start_poll(cq, &options) == ENOENT) return;
        do {
            redeem({.wr_id = cq->wr_id,
                    .status = cq->status,
                    .byte_len = ibv_wc_read_byte_len(cq),
                    .imm_data = ibv_wc_read_imm_data(cq)});
        } while (ibv_next_poll(cq) != ENOENT);
        ibv_end_poll(cq);
    }

    Shared& shared_;
    ibv_pd* pd_;
    Dice& dice_;
    std::shared_ptr<Connection> connection_;
    Ticket sent_;
    Ticket received_;
};

// Each of these takes addresses that regions have just left, and would see a stray write.
void allocate(Dice& dice) {
    const Bytes expected = pattern(dice.any(), 2 * dice.size());
    auto* block = static_cast<uint8_t*>(std::malloc(expected.size()));
    std::ranges::copy(expected, block);
    std::this_thread::sleep_for(200us);
    auto* grown = static_cast<uint8_t*>(std::realloc(block, expected.size() + 8 * dice.size()));
    const bool intact = holds(grown, expected);
    std::free(grown);
    REQUIRE(intact);
}

void remap(Dice& dice) {
    const Bytes expected = pattern(dice.any(), dice.size());
    uint8_t* block = map(expected.size());
    std::ranges::copy(expected, block);
    std::this_thread::sleep_for(200us);
    block = move_away(block, expected.size());
    REQUIRE(holds(block, expected));
    check(::madvise(block, expected.size(), MADV_DONTNEED), "discard");
    REQUIRE(holds(block, Bytes(expected.size())));
    unmap(block, expected.size());
}

// The child unmaps its copy of a region, which stays whole for the parent.
void fork_a_child(Shared& shared, Dice& dice) {
    const Bytes expected = pattern(dice.any());
    uint8_t* block = map(kSize);
    std::ranges::copy(expected, block);
    const Mr region = reg_mr(shared.nic.pd, block, kSize);
    const auto require_readable = [&](ibv_pd* pd, const ibv_mr* source) {
        const Buffer target(pd, 0);
        REQUIRE(perform(Link(pd).client.qp, request(IBV_WR_RDMA_WRITE, target.remote()),
                        sge_of(source, block)) == IBV_WC_SUCCESS);
        REQUIRE(target.bytes == expected);
    };
    REQUIRE(succeeds(in_child([&] {
        REQUIRE(holds(block, expected));
        if (!kChildMayAllocate) return;
        const Nic nic;
        require_readable(nic.pd, reg_mr(nic.pd, block, kSize).get());
        unmap(block, kSize);
    })));
    require_readable(shared.nic.pd, region.get());
    unmap(block, kSize);
    std::this_thread::sleep_for(10ms);
}

void repin(pthread_t thread, const cpu_set_t& allowed, Dice& dice) {
    cpu_set_t wanted = allowed, found;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu)
        if (CPU_ISSET(cpu, &wanted) && CPU_COUNT(&wanted) > 1 && dice.below(3) == 0)
            CPU_CLR(cpu, &wanted);
    must(::pthread_setaffinity_np(thread, sizeof wanted, &wanted), "pin a thread");
    std::this_thread::sleep_for(1ms);
    must(::pthread_getaffinity_np(thread, sizeof found, &found), "read a thread's affinity");
    REQUIRE(CPU_EQUAL(&found, &wanted));
}

void stress(uint32_t seed, int steps) {
    Shared shared;
    std::atomic<int> busy_users = kUsers;
    std::atomic<bool> may_end = false;
    uint32_t thread_count = 0;
    const auto start_thread = [&](const std::function<void(Dice&)>& body) {
        return std::thread([body, dice = Dice(seed, ++thread_count)]() mutable { body(dice); });
    };
    const auto start_disturber = [&](const std::function<void(Dice&)>& step) {
        return start_thread([&, step](Dice& dice) {
            while (busy_users > 0) step(dice);
        });
    };

    std::array<std::thread, kUsers> users;
    for (std::thread& thread : users)
        thread = start_thread([&](Dice& dice) {
            User user(shared, dice);
            for (int step = 0; step < steps; ++step) user.step();
            --busy_users;
            // It may still be repinned.
            may_end.wait(false);
        });
    cpu_set_t allowed;
    check(::sched_getaffinity(0, sizeof allowed, &allowed), "read the affinity");
    std::array disturbers{start_disturber(allocate), start_disturber(remap),
                          start_disturber([&](Dice& dice) { fork_a_child(shared, dice); }),
                          start_disturber([&](Dice& dice) {
                              repin(dice.pick(users).native_handle(), allowed, dice);
                          })};
    for (std::thread& thread : disturbers) thread.join();
    may_end = true;
    may_end.notify_all();
    for (std::thread& thread : users) thread.join();

    std::ranges::sort(shared.fetched);
    for (size_t index = 0; index < shared.fetched.size(); ++index)
        REQUIRE(shared.fetched[index] == index);
    REQUIRE(shared.counter == shared.fetched.size());
}

}  // namespace

// A failed check on any thread ends the process through std::terminate, which prints it.
// NOLINTNEXTLINE(bugprone-exception-escape)
int main(int argc, char** argv) {
    if (argc != 3) uroce::fail(EINVAL, "usage: verbs-stress SEED STEPS");
    // First, since a crash or a sanitizer's report leaves no chance later.
    say(fmt::format("seed {}", argv[1]).c_str());
    stress(std::stoul(argv[1]), std::stoi(argv[2]));
    say("every byte is right");
}
