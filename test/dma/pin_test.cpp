// The test's own memory stands for a program's. A thread stands for the control plane.
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <list>
#include <numeric>
#include <random>
#include <thread>

#include "base/pages.hpp"
#include "base/store_once.hpp"
#include "dma/pin_table.hpp"
#include "dma/process_memory.hpp"
#include "dma/queue.hpp"
#include "support/catch.hpp"

namespace uroce::test {
namespace {

using namespace dma;

const size_t kPage = ::getpagesize();

uint8_t* map_pages(size_t count, void* at = nullptr) {
    void* pages = ::mmap(at, count * kPage, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0);
    return static_cast<uint8_t*>(pages);
}

Interval interval_of(const uint8_t* start, size_t pages) {
    return pages_of(reinterpret_cast<uint64_t>(start), pages * kPage);
}

struct Program final : Client {
    static Fd open_userfaults(bool wanted) {
        const int flags = O_CLOEXEC | UFFD_USER_MODE_ONLY;
        return Fd(wanted ? static_cast<int>(::syscall(SYS_userfaultfd, flags)) : -1);
    }

    explicit Program(bool watched)
        : table(Userfaults(open_userfaults(watched), open_userfaults(watched))) {
        space.pins = &table;
        table.attach(*status);
        reader = std::jthread([this](const std::stop_token& stop) {
            for (pollfd events{table.descriptor(), POLLIN}; !stop.stop_requested();)
                if (::poll(&events, 1, 1) == 1) table.catch_up();
        });
    }
    Program(const Program&) = delete;
    ~Program() { table.yield_userfaults(watched_range); }

    Pin& pin(Interval pages) {
        watched_range = watched_range | pages;
        Pin& made = pins.emplace_back(table, Pin::Setup{space, pages, pages, false, *status, 0,
                                                        [this](uint64_t) { explain(); }});
        made.publish_state();
        return made;
    }

    void explain() {
        if (lacks_memory) throw std::bad_alloc();
        ++discards;
    }

    // As the shim's wrappers do, around `action`.
    void change(Interval pages, uint64_t kept, const void* now_at, const auto& action) {
        abi::ChangeOutcome& outcome = status->changes[table.begin_change(*status, pages, false)];
        action();
        outcome.kept = kept;
        outcome.now_at = reinterpret_cast<uint64_t>(now_at);
        outcome.done = 1;
    }

    bool copy(Direction direction, Pin& through, uint64_t address, std::span<uint8_t> bytes) {
        failed = false;
        const Address place{&space, address, &through};
        direction == Direction::read ? dma->read(place, bytes, {this})
                                     : dma->write(place, bytes, {this});
        dma->run();
        dma->report_failures();
        return !failed;
    }
    void copy_failed(const Tag& /*tag*/) override { failed = true; }

    ProcessMemory space{{::getpid(), ::geteuid(), 0},
                        Fd(::open("/proc/self/mem", O_RDWR)),
                        reinterpret_cast<uint64_t>(&kPage)};
    std::unique_ptr<abi::MemoryStatus> status = std::make_unique<abi::MemoryStatus>();
    std::unique_ptr<Queue> dma = std::make_unique<Queue>();
    PinTable table;
    std::list<Pin> pins;
    Interval watched_range;
    unsigned discards = 0;
    bool lacks_memory = false;
    bool failed = false;
    std::jthread reader;
};

}  // namespace

TEST_CASE("A pin follows its pages through random changes, by either way of hearing of them") {
    constexpr size_t kPages = 24;
    const bool watched = GENERATE(false, true);
    std::mt19937 dice(GENERATE(range(0, 20)));
    Program program(watched);
    if (watched && program.table.descriptor() < 0) {
        WARN("skipped: userfaultfd is forbidden here");
        return;
    }
    // The region is the first half. `owner` says which of its pages each place holds.
    uint8_t* area = map_pages(2 * kPages);
    std::vector<int> owner(2 * kPages, -1);
    std::iota(owner.begin(), owner.begin() + kPages, 0);
    const Interval region = interval_of(area, kPages);
    Pin& pin = program.pin(region);
    program.watched_range = interval_of(area, 2 * kPages);
    CHECK(program.status->is_intact(0));

    for (uint8_t round = 1; round <= 12; ++round) {
        const size_t first = dice() % (2 * kPages - 2);
        uint8_t* start = area + first * kPage;
        const size_t to = dice() % (2 * kPages);
        if (const unsigned kind = dice() % 4; kind == 0) {
            program.change(interval_of(start, 2), 0, start, [&] { map_pages(2, start); });
            owner[first] = owner[first + 1] = -1;
        } else if (kind == 1) {
            program.change(interval_of(start, 1), kPage, start,
                           [&] { ::mprotect(start, kPage, PROT_READ); });
        } else if (to != first) {
            uint8_t* target = area + to * kPage;
            program.change(interval_of(target, 1), 0, target, [&] { map_pages(1, target); });
            program.change(interval_of(start, 1), kPage, target, [&] {
                ::syscall(SYS_mremap, start, kPage, kPage,
                          MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP, target);
            });
            owner[to] = std::exchange(owner[first], -1);
        }

        std::vector<uint8_t> before(2 * kPages);
        for (size_t place = 0; place < before.size(); ++place) before[place] = area[place * kPage];
        std::vector<uint8_t> bytes(region.size());
        for (size_t page = 0; page < kPages; ++page) bytes[page * kPage] = round * 16 + page;
        REQUIRE(program.copy(Direction::write, pin, region.from, bytes));
        for (size_t place = 0; place < before.size(); ++place)
            REQUIRE(area[place * kPage] ==
                    (owner[place] < 0 ? before[place] : bytes[owner[place] * kPage]));
        for (int page = 0; page < int{kPages}; ++page) {
            uint8_t byte = 0;
            const bool is_there = std::ranges::count(owner, page) > 0;
            REQUIRE(program.copy(Direction::read, pin, region.from + page * kPage, {&byte, 1}) ==
                    is_there);
            REQUIRE(byte == (is_there ? bytes[page * kPage] : 0));
        }
    }
    CHECK(program.discards == (std::ranges::count(owner, -1) > long{kPages}));
    ::munmap(area, 2 * kPages * kPage);
}

TEST_CASE("The report of an earlier munmap does not touch a pin that has since got the address") {
    Program program(true);
    if (program.table.descriptor() < 0) {
        WARN("skipped: userfaultfd is forbidden here");
        return;
    }
    program.reader = {};
    uint8_t* page = map_pages(1);
    const Interval pages = interval_of(page, 1);
    Pin& earlier = program.pin(pages);
    // It replaces the mapping, and then waits until the event is read.
    const std::jthread replacer([&] {
        ::syscall(SYS_mmap, page, kPage, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    });
    pollfd event{program.table.descriptor(), POLLIN};
    REQUIRE(::poll(&event, 1, -1) == 1);
    Pin& later = program.pin(pages);

    uint8_t bytes[] = {1, 2};
    CHECK(program.copy(Direction::write, later, pages.from, {&bytes[0], 1}));
    CHECK(program.copy(Direction::write, earlier, pages.from, {&bytes[1], 1}));
    CHECK(*page == 1);
    CHECK(program.discards == 1);
}

TEST_CASE("A copy waits for a change that is under way") {
    Program program(false);
    uint8_t* pages = map_pages(2);
    const Interval first = interval_of(pages, 1);
    Pin& pin = program.pin(first);
    uint8_t byte = 7;
    std::jthread worker;
    program.change(first, kPage, pages + kPage, [&] {
        worker = std::jthread([&] { program.copy(Direction::write, pin, first.from, {&byte, 1}); });
        ::syscall(SYS_mremap, pages, kPage, kPage, MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP,
                  pages + kPage);
    });
    worker.join();
    CHECK(pages[0] == 0);
    CHECK(pages[kPage] == 7);
}

TEST_CASE("With no memory to explain a discarded write, the next one is explained") {
    Program program(false);
    uint8_t* page = map_pages(1);
    const Interval pages = interval_of(page, 1);
    Pin& pin = program.pin(pages);
    program.change(pages, 0, page, [&] { map_pages(1, page); });
    uint8_t byte = 7;
    for (const bool lacks_memory : {true, false, false}) {
        program.lacks_memory = lacks_memory;
        CHECK(program.copy(Direction::write, pin, pages.from, {&byte, 1}));
        CHECK(program.discards == !lacks_memory);
    }
}

TEST_CASE("After deregistration the shim may copy, unless every page had gone") {
    const size_t lost = GENERATE(1, 2);
    Program program(false);
    uint8_t* pages = map_pages(2);
    program.pin(interval_of(pages, 2));
    program.change(interval_of(pages, lost), 0, pages, [&] { map_pages(lost, pages); });
    program.pins.clear();
    CHECK(program.status->region(0) ==
          (lost == 2 ? abi::RegionState::changed : abi::RegionState::absent));
}

TEST_CASE("An interval set finds what a search of every interval finds") {
    std::mt19937_64 dice(1);
    const auto any_interval = [&] {
        const uint64_t from = dice() % 5000;
        return Interval{from, from + 1 + dice() % (uint64_t{1} << dice() % 12)};
    };
    std::vector<Interval> all(300);
    IntervalSet<Interval> set;
    for (Interval& interval : all) set.insert(set.make_node(interval = any_interval(), &interval));
    for (Interval& leaving : all) {
        const Interval wanted = any_interval();
        long found = 0;
        set.any_overlap(wanted, [&](Interval*) { return ++found == 0; });
        REQUIRE(found == std::count_if(&leaving, all.data() + all.size(),
                                       [&](Interval each) { return !(each & wanted).empty(); }));
        REQUIRE(set.extract(leaving, &leaving));
    }
}

TEST_CASE("store_once copies every size at every alignment, and nothing else") {
    std::array<uint8_t, 300> from{};
    std::iota(from.begin(), from.end(), 1);
    for (size_t offset = 0; offset <= 64; ++offset) {
        for (size_t size = 0; size < from.size(); ++size) {
            alignas(64) std::array<uint8_t, 400> to{};
            std::array<uint8_t, 400> expected{};
            std::copy_n(from.begin(), size, &expected[offset]);
            store_once(&to[offset], from.data(), size);
            if (to != expected) FAIL(size << " bytes at " << offset);
        }
    }
}

}  // namespace uroce::test
