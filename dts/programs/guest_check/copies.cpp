// When bytes reach a program's memory, and how often.
#include "rig.hpp"

namespace guest_check {
namespace {

// A small message has arrived, and its completion waits in the CQ.
struct Unpolled {
    Unpolled() {
        expect_message(link->server.qp, sge_of(region.get(), inbox));
        REQUIRE(perform(link->client.qp, link->message(), source.sge(message.size())) ==
                IBV_WC_SUCCESS);
    }
    void poll() const { REQUIRE(next_success(link->server.cq).byte_len == message.size()); }

    Nic nic;
    Bytes message = pattern(1, 32);
    Buffer source{nic.pd, 1};
    uint8_t* inbox = map(kSize);
    Mr region = reg_mr(nic.pd, inbox, kSize);
    std::optional<Link> link{nic.pd};
};

void polled_after_munmap() {
    const Unpolled bare;
    unmap(bare.inbox, kSize);
    bare.poll();

    const Unpolled reused;
    unmap(reused.inbox, kSize);
    reuse(reused.inbox);
    reused.poll();
    REQUIRE(is_as_reused(reused.inbox));
}

void polled_after_raw_munmap() {
    for (const bool has_successor : {true, false}) {
        const Unpolled unpolled;
        check(raw_syscall(SYS_munmap, unpolled.inbox, kSize), "unmap");
        if (has_successor) reuse(unpolled.inbox);
        unpolled.poll();
        REQUIRE(!has_successor || is_as_reused(unpolled.inbox));
    }
}

void polled_after_mprotect() {
    const Unpolled unpolled;
    protect(unpolled.inbox, kSize, PROT_READ);
    unpolled.poll();
    REQUIRE(holds(unpolled.inbox, unpolled.message));
}

void polled_after_mremap() {
    const Unpolled unpolled;
    const uint8_t* moved = move_away(unpolled.inbox, kSize);
    reuse(unpolled.inbox);
    unpolled.poll();
    REQUIRE(holds(moved, unpolled.message) && is_as_reused(unpolled.inbox));
}

void polled_after_dereg() {
    Unpolled unpolled;
    unpolled.region.reset();
    unpolled.poll();
    REQUIRE(holds(unpolled.inbox, unpolled.message));
}

// The region now has other pages, which the shim may not touch.
void polled_after_rereg() {
    const Fd file = memory_file(kSize);
    for (uint8_t* other : {map(kSize), map(kSize, MAP_PRIVATE, file.get())}) {
        const Unpolled unpolled;
        must(ibv_rereg_mr(unpolled.region.get(), IBV_REREG_MR_CHANGE_TRANSLATION, nullptr, other,
                          kSize, 0),
             "move a region");
        protect(other, kSize, PROT_READ);
        unpolled.poll();
        REQUIRE(holds(unpolled.inbox, unpolled.message) && holds(other, Bytes(kSize)));
    }
}

// The page that goes is not the message's.
void polled_after_dereg_with_a_hole() {
    Unpolled unpolled;
    unmap(unpolled.inbox + kPage, kPage);
    unpolled.region.reset();
    unpolled.poll();
    REQUIRE(holds(unpolled.inbox, unpolled.message));
}

void polled_after_dereg_and_munmap() {
    Unpolled unpolled;
    unpolled.region.reset();
    unmap(unpolled.inbox, kSize);
    unpolled.poll();
}

// The connection has stopped, so the buffer may serve something else during the teardown.
void never_polled() {
    for (const bool region_first : {true, false}) {
        std::optional<Unpolled> unpolled(std::in_place);
        uint8_t* inbox = unpolled->inbox;
        move_to(unpolled->link->server.qp, IBV_QPS_ERR);
        reuse(inbox);
        if (region_first) unpolled->region.reset();
        move_to(unpolled->link->server.qp, IBV_QPS_RESET);
        unpolled.reset();
        REQUIRE(is_as_reused(inbox));
    }
}

// A thread takes each value out of a mailbox, so it finds one again only if that is stored twice.
void word_is_stored_once(uint8_t* page, uint64_t writes) {
    const Nic nic;
    const Link link(nic.pd);
    std::array<uint64_t, 32> values{};
    const Mr source = reg_mr(nic.pd, values.data(), sizeof values);
    const Mr region = reg_mr(nic.pd, page, kPage);
    const std::atomic_ref mailbox(*reinterpret_cast<uint64_t*>(page));
    uint64_t last_taken = 0;
    const auto take = [&] {
        const uint64_t value = mailbox.exchange(0);
        if (value == 0) return;
        REQUIRE(value != last_taken);
        last_taken = value;
    };
    Background taker(take);
    // Each value has one byte that is not 0, so a store that goes byte by byte cannot tear it.
    for (uint64_t count = 0; count < writes;) {
        for (uint64_t& value : values) {
            value = 0;
            reinterpret_cast<uint8_t*>(&value)[count % 8] = count / 8 % 255 + 1;
            ++count;
            post(link.client.qp, request(IBV_WR_RDMA_WRITE, {number(page), region->rkey}),
                 sge_of(source.get(), &value, sizeof value));
        }
        for (size_t done = 0; done < values.size(); ++done) next_success(link.client.cq);
    }
    taker.finish();
    take();
    REQUIRE(last_taken != 0);
}

// Three QPs add to the words A, B and A at once, and B's page is out of the program's reach.
void atomic_is_applied_once(void (*take_away)(uint8_t*), ibv_wc_status status_of_b) {
    const Nic nic;
    const Buffer results(nic.pd, 1);
    uint8_t* block = map(3 * kPage);
    const Mr region = reg_mr(nic.pd, block, 2 * kPage);
    take_away(block + kPage);
    for (uint64_t round = 1; round <= 30; ++round) {
        const Link links[] = {Link(nic.pd), Link(nic.pd), Link(nic.pd)};
        // The worker falls asleep, and then finds all three in one burst.
        std::this_thread::sleep_for(1ms);
        for (const size_t index : {0, 1, 2})
            post(links[index].client.qp,
                 request(IBV_WR_ATOMIC_FETCH_AND_ADD,
                         {number(block + index % 2 * kPage), region->rkey}),
                 sge_of(results.region.get(), &results.bytes[8 * index], 8));
        for (const size_t index : {0, 1, 2})
            require_status(wait_completion(links[index].client.cq).status,
                           index == 1 ? status_of_b : IBV_WC_SUCCESS, "an atomic", 8);
        REQUIRE(*reinterpret_cast<uint64_t*>(block) == 2 * round);
    }
}

void atomic_beside_protected_page() {
    atomic_is_applied_once([](uint8_t* page) { protect(page, kPage, PROT_READ); }, IBV_WC_SUCCESS);
}

void atomic_beside_lost_page() {
    atomic_is_applied_once([](uint8_t* page) { unmap(page, kPage); }, IBV_WC_REM_ACCESS_ERR);
}

// For valgrind: each buffer is uninitialised until the NIC fills it.
void into_fresh_buffers() {
    const Nic nic;
    const auto deliver = [&](uint32_t size, const std::function<void(Probe&, const Bytes&)>& way) {
        const std::unique_ptr<uint8_t[]> fresh(new uint8_t[kSize]);
        const Mr region = reg_mr(nic.pd, fresh.get(), kSize);
        Probe probe(region.get(), fresh.get());
        way(probe, pattern(1, size));
        REQUIRE(holds(fresh.get(), pattern(1, size)));
    };
    for (const uint32_t size : kSizes) {
        deliver(size, &Probe::receive);
        deliver(size, &Probe::read_into);
        deliver(size, [](Probe& probe, const Bytes& bytes) { probe.write(bytes); });
    }
    deliver(8, &Probe::fetch_into);
}

// A ConnectX puts these in the buffer itself, so a program may look there before it polls.
void lands_on_arrival() {
    const Nic nic;
    const Buffer source(nic.pd, 1);
    for (const auto& [type, size] :
         {std::pair{IBV_QPT_RC, 33U}, {IBV_QPT_RC, 64U}, {IBV_QPT_UC, 48U}, {IBV_QPT_UD, 8U}}) {
        const Link link(nic.pd, type);
        const Buffer inbox(nic.pd, 2);
        expect_message(link.server.qp, inbox.sge());
        REQUIRE(perform(link.client.qp, link.message(), source.sge(size)) == IBV_WC_SUCCESS);
        const uint8_t* payload = &inbox.bytes[type == IBV_QPT_UD ? sizeof(ibv_grh) : 0];
        for (const auto deadline = uroce::Clock::now() + 20s; !holds(payload, pattern(1, size));
             std::this_thread::sleep_for(1ms))
            REQUIRE(uroce::Clock::now() < deadline);
        next_success(link.server.cq);
    }
}

}  // namespace

Table copy_cases() {
    return {
        {"poll-after-munmap", polled_after_munmap},
        {"raw-poll-after-munmap", polled_after_raw_munmap},
        {"poll-after-mprotect", polled_after_mprotect},
        {"poll-after-mremap", polled_after_mremap},
        {"poll-after-dereg", polled_after_dereg},
        {"poll-after-rereg", polled_after_rereg},
        {"poll-after-dereg-hole", polled_after_dereg_with_a_hole},
        {"poll-after-dereg-munmap", polled_after_dereg_and_munmap},
        {"never-polled", never_polled},
        {"lands-on-arrival", lands_on_arrival},
        {"word-once-private", [] { word_is_stored_once(map(kPage), 10'000); }},
        {"word-once-shared",
         [] {
             const Fd file = memory_file(kPage);
             word_is_stored_once(map(kPage, MAP_SHARED, file.get()), 200'000);
         }},
        {"atomic-once-protected", atomic_beside_protected_page},
        {"atomic-once-lost", atomic_beside_lost_page},
        {"fresh-buffers", into_fresh_buffers},
    };
}

}  // namespace guest_check
