// A verb's cost does not grow with the idle things around it.
#include "rig.hpp"

namespace guest_check {
namespace {

// The least of many tries, in this thread's own CPU time, which other load hardly changes.
std::chrono::nanoseconds least_cost(const std::function<void()>& prepare,
                                    const std::function<void()>& call) {
    const auto cpu_time = [] {
        timespec now{};
        check(::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now), "read the clock");
        return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
    };
    auto least = std::chrono::nanoseconds::max();
    for (int round = 0; round < 50; ++round) {
        prepare();
        const auto start = cpu_time();
        call();
        least = std::min(least, cpu_time() - start);
    }
    return least;
}

// With a hundred times as many idle things, a scan would cost far more than the bound.
void require_flat_cost(const std::function<void()>& add_idle, const std::function<void()>& prepare,
                       const std::function<void()>& call) {
    for (int count = 0; count < 100; ++count) add_idle();
    const auto among_few = least_cost(prepare, call);
    for (int count = 100; count < 10'000; ++count) add_idle();
    const auto among_many = least_cost(prepare, call);
    if (among_many > 8 * among_few)
        uroce::fail(EPROTO, "the cost grew from {} to {} ns", among_few.count(),
                    among_many.count());
}

// New mappings lie below older ones, so this one is the last in /proc/self/maps.
void register_among_mappings() {
    const Nic nic;
    uint8_t* oldest = map(kPage, MAP_SHARED | MAP_ANONYMOUS);
    Mr region;
    require_flat_cost([] { map(kPage, MAP_SHARED | MAP_ANONYMOUS); }, [&] { region.reset(); },
                      [&] { region = reg_mr(nic.pd, oldest, kPage); });
}

void deregister_among_cqs() {
    const Nic nic;
    const Link link(nic.pd);
    const Buffer source(nic.pd, 1);
    std::vector<Cq> idle;
    std::optional<Buffer> inbox;
    const auto receive = [&] {
        expect_message(link.server.qp, inbox.emplace(nic.pd, 2).sge());
        link.send(source.sge(8));
    };
    require_flat_cost([&] { idle.push_back(create_cq(nic.context, 16)); }, receive,
                      [&] { inbox->region.reset(); });
}

void unmap_among_regions() {
    const Nic nic;
    uint8_t* registered = map(10'000 * kPage);
    std::vector<Mr> idle;
    uint8_t* page = nullptr;
    require_flat_cost(
        [&] { idle.push_back(reg_mr(nic.pd, registered + idle.size() * kPage, kPage)); },
        [&] { page = map(kPage); }, [&] { unmap(page, kPage); });
}

// Linux allows a process 65,530 mappings, and joins these into one unless they are watched.
void mappings_are_not_used_up() {
    const auto count_mappings = [] {
        std::ifstream maps("/proc/self/maps");
        return std::count(std::istreambuf_iterator<char>(maps), {}, '\n');
    };
    const Nic nic;
    const auto before = count_mappings();
    for (int count = 0; count < 10'000; ++count) reg_mr(nic.pd, map(kPage), kPage).reset();
    REQUIRE(count_mappings() - before <= 8300);

    uint8_t* block = map(kSize);
    const Mr region = reg_mr(nic.pd, block, kSize);
    require_live_at(region.get(), block, block);
    unmap(block, kSize);
    require_lost(region.get(), block);
}

}  // namespace

Table cost_cases() {
    return {
        {"register-among-mappings", register_among_mappings},
        {"many-mappings", mappings_are_not_used_up},
        {"deregister-among-cqs", deregister_among_cqs},
        {"unmap-among-regions", unmap_among_regions},
    };
}

}  // namespace guest_check
