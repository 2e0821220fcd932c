// What the verbs library finds out about registered memory, and when it copies by itself.
#include <thread>

#include "base/pages.hpp"
#include "support/catch.hpp"
#include "verbs/registrations.hpp"
#include "verbs/wrappers.hpp"

namespace uroce::verbs {

// These stand in for the rest of the library, which would wrap this program's munmap and free.
namespace {
bool is_preloaded = true;
}
bool wrappers_see_protection() { return is_preloaded; }
ProcessLock::ProcessLock(During /*during*/) {}
ProcessLock::~ProcessLock() = default;

namespace {

const uint64_t kPage = ::getpagesize();

// Pages that a test maps as it likes, between neighbours that no mapping can merge with.
struct Pages {
    static constexpr size_t kCount = 8;
    static constexpr int kReadWrite = PROT_READ | PROT_WRITE;

    Pages() = default;
    Pages(const Pages&) = delete;
    ~Pages() { ::munmap(start, kCount * kPage); }

    void map(size_t first, size_t count, int rights = kReadWrite,
             int flags = MAP_PRIVATE | MAP_ANONYMOUS, int file = -1, size_t offset = 0) const {
        REQUIRE(::mmap(start + first * kPage, count * kPage, rights, flags | MAP_FIXED, file,
                       offset) != MAP_FAILED);
    }
    Interval pages(size_t first, size_t count) const {
        return {number(start) + first * kPage, number(start) + (first + count) * kPage};
    }
    // It leaves out a little at each end.
    abi::RegisterRegion region(size_t first, size_t count) const {
        const uint64_t address = pages(first, count).from + 8;
        return {.address = address, .length = count * kPage - 16, .iova = address};
    }

    uint8_t* const start = static_cast<uint8_t*>(
        ::mmap(nullptr, kCount* kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
};

bool is_same(Interval a, Interval b) { return a.from == b.from && a.to == b.to; }

struct Mappings : Pages {
    // A descriptor that fails the query makes the library read the text, as before Linux 6.11.
    const bool reads_text = GENERATE(false, true);
    const Fd spare = reads_text ? Fd(::open("/dev/null", O_RDONLY)) : open_maps();
    const MemoryMap kernel{shim::OpenFile(spare.get())};
};

TEST_CASE_METHOD(Mappings, "private memory is described by the whole mappings that hold it") {
    map(1, 2);
    map(3, 2, PROT_READ);
    abi::RegisterRegion described = region(2, 2);
    CHECK(kernel.examine(described).aliases.empty());
    CHECK(described.is_anonymous);
    CHECK_FALSE(described.is_read_only_file);
    CHECK(is_same(described.mappings, pages(1, 4)));
    CHECK(is_same(kernel.mapping_at(pages(3, 1).from), pages(3, 2)));

    CHECK_FALSE(kernel.is_split(pages(1, 2), false));
    CHECK(kernel.is_split(pages(2, 2), false));
    CHECK_FALSE(kernel.is_split(pages(2, 2), true));
}

TEST_CASE_METHOD(Mappings, "a range with a hole is not described, and cannot be pinned") {
    map(1, 3);
    ::munmap(start + 2 * kPage, kPage);
    abi::RegisterRegion described = region(1, 3);
    kernel.examine(described);
    CHECK_FALSE(described.is_anonymous);
    CHECK(described.mappings.empty());
    CHECK_FALSE(kernel.is_split(pages(1, 3), false));
    CHECK_FALSE(fault_in(described.address, described.length, false));
    errno = EDOM;
    const std::pair found{kernel.mapping_at(pages(2, 1).from), errno};
    CHECK(found.first.empty());
    CHECK(found.second == EDOM);
}

TEST_CASE_METHOD(Mappings, "a file that is mapped privately is not taken for anonymous memory") {
    // Its line in /proc/self/maps is longer than the library keeps.
    const Fd file = make_shared_memory(std::string(249, 'n').c_str(), kPage);
    map(1, 1, PROT_READ, MAP_PRIVATE, file.get());
    map(2, 1);
    abi::RegisterRegion described = region(1, 1);
    kernel.examine(described);
    CHECK_FALSE(described.is_anonymous);
    CHECK(described.is_read_only_file);
    CHECK(fault_in(described.address, described.length, false));
    CHECK_FALSE(fault_in(described.address, described.length, true));
    CHECK(is_same(kernel.mapping_at(pages(2, 1).from), pages(2, 1)));
}

TEST_CASE_METHOD(Mappings, "shared pages get an alias that outlasts the program's mapping") {
    const Fd file = make_shared_memory("with spaces", 4 * kPage);
    map(1, 3, kReadWrite, MAP_SHARED, file.get(), kPage);
    abi::RegisterRegion described = region(2, 1);
    SharedPages shared = kernel.examine(described);
    CHECK(described.file_offset == 2 * kPage + 8);
    CHECK(shim::OpenFile(shared.file.get()).is_same_file(shim::OpenFile(file.get())));

    *reinterpret_cast<uint8_t*>(described.address) = 42;
    map(1, 3);
    REQUIRE(described.alias != 0);
    CHECK(*reinterpret_cast<uint8_t*>(described.alias) == 42);
    shared.aliases.clear();
    CHECK(kernel.mapping_at(described.alias).empty());
}

TEST_CASE_METHOD(Mappings, "in a region of several mappings, only the shared part gets an alias") {
    map(1, 1);
    map(2, 2, kReadWrite, MAP_SHARED | MAP_ANONYMOUS);
    abi::RegisterRegion described = region(1, 2);
    const SharedPages shared = kernel.examine(described);
    CHECK(is_same(shared.aliases.at(0).original(), pages(2, 1)));
    CHECK(described.alias == 0);
    CHECK_FALSE(described.is_anonymous);
    CHECK_FALSE(shared.file);
}

struct Registered : Pages {
    static constexpr uint32_t kNumber = 5, kKey = kNumber << 8 | 0x33;

    Registered() {
        map(1, 2);
        definition.is_anonymous = true;
        registrations.status().region(kNumber) = abi::RegionState::intact;
    }
    ~Registered() { is_preloaded = true; }

    void add() { registrations.add(mr, definition, Registrations::prepare(mr, definition), {}); }
    bool overlaps(size_t page) const {
        return registrations.overlap(ProcessLock(), pages(page, 1));
    }
    bool gathers() const {
        uint8_t byte = 0;
        return registrations.gather({definition.iova, 1, kKey}, &byte);
    }
    bool scatters() const {
        auto& byte = *reinterpret_cast<uint8_t*>(definition.address) = 0;
        registrations.scatter(
            {.byte_len = 1, .target = {definition.address, kNumber}, .payload = {42}});
        return byte == 42;
    }

    const ibv_mr mr{.lkey = kKey};
    abi::RegisterRegion definition = region(1, 2);
    Registrations registrations{make_shared_memory("status", sizeof(abi::MemoryStatus))};
};

TEST_CASE_METHOD(Registered, "the wrappers look for a pinned region's pages while it exists") {
    const bool on_demand = GENERATE(false, true);
    if (on_demand) definition.access = IBV_ACCESS_ON_DEMAND;
    add();
    CHECK(Registrations::exist() == !on_demand);
    for (size_t page = 0; page < 4; ++page)
        CHECK(overlaps(page) == (!on_demand && (page == 1 || page == 2)));
    registrations.remove(mr, false);
    CHECK_FALSE(Registrations::exist());
    CHECK_FALSE(overlaps(1));
}

TEST_CASE_METHOD(Registered, "the library copies only while the daemon calls the region intact") {
    add();
    CHECK(scatters());
    CHECK(gathers() == bool(__libc_single_threaded));
    SECTION("the kernel has reported a change") { registrations.status().updating = 1; }
    SECTION("it has changed") {
        registrations.status().region(kNumber) = abi::RegionState::changed;
    }
    CHECK_FALSE(scatters());
    CHECK_FALSE(gathers());
}

// After this the program has had a second thread, so it comes last.
TEST_CASE_METHOD(Registered, "a post reads no memory that could vanish under it") {
    SECTION("a file could be truncated") { definition.is_anonymous = false; }
    SECTION("mprotect would go unnoticed") { is_preloaded = false; }
    SECTION("another thread could unmap it") {
        std::thread([] {}).join();
    }
    add();
    CHECK_FALSE(gathers());
}

TEST_CASE("an SGE is readable only within its region, and by its exact key") {
    const uint8_t bytes[16]{};
    ReadableRegions regions;
    regions.add(0x133, 1000, sizeof bytes, bytes);
    const auto find = [&](const ibv_sge& sge) -> const void* { return regions.find(sge); };
    CHECK(find({1004, 12, 0x133}) == bytes + 4);
    CHECK_FALSE(find({1004, 13, 0x133}));
    CHECK_FALSE(find({999, 2, 0x133}));
    CHECK_FALSE(find({1017, 0, 0x133}));
    CHECK_FALSE(find({1000, 1, 0x134}));

    regions.remove(0x133 + (1024 << 8));  // another region with the same slot
    CHECK(find({1000, 1, 0x133}));
    regions.remove(0x133);
    CHECK_FALSE(find({1000, 1, 0x133}));
}

}  // namespace
}  // namespace uroce::verbs
