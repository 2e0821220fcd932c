#include <fcntl.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <numeric>
#include <random>
#include <thread>

#include "base/mapping.hpp"
#include "dma/mapped_file.hpp"
#include "dma/process_memory.hpp"
#include "support/catch.hpp"
#include "support/rig.hpp"

namespace uroce::test {
namespace {

using namespace dma;
using namespace transport;

const Accessor kOwner{kPd, 20};

struct FailureLog final : Client {
    void copy_failed(const Tag& tag) override { failures.push_back(tag.sequence); }
    std::vector<uint32_t> failures;
};

// Records the size of each local piece, and how many remote pieces each call has.
struct Recorder final : AddressSpace {
    size_t transfer(Direction direction, std::span<const iovec> local,
                    std::span<const iovec> remote) override {
        for (const iovec& piece : local) sizes.push_back(piece.iov_len);
        calls.push_back(remote.size());
        return memory.transfer(direction, local, remote);
    }
    Address at(void* address) { return {this, reinterpret_cast<uint64_t>(address)}; }

    LocalMemory memory;
    std::vector<size_t> sizes;
    std::vector<size_t> calls;
};

}  // namespace

TEST_CASE("A key reaches its own range, with its own rights, from its own PD") {
    Node node(1);
    const KeyTable& keys = node.tables.keys;
    const Region& region = node.add_region(100, IBV_ACCESS_REMOTE_READ);
    const auto denial = [&](int64_t offset, uint64_t length, uint32_t right = 0) {
        return keys.translate(kOwner, region.key, region.address(offset), length, right).denial;
    };
    CHECK(keys.translate(kOwner, region.key, region.address(7), 1, 0).address.value ==
          region.address(7));
    CHECK(denial(0, 100, IBV_ACCESS_REMOTE_READ) == Denial::none);
    CHECK(denial(100, 0) == Denial::none);
    CHECK(denial(0, 101) == Denial::out_of_range);
    CHECK(denial(-1, 1) == Denial::out_of_range);
    CHECK(denial(50, UINT64_MAX - 10) == Denial::out_of_range);
    CHECK(denial(0, 1, IBV_ACCESS_LOCAL_WRITE) == Denial::no_right);
    for (const uint32_t near_miss : {region.key + 1, region.key + (abi::kMaxKeys << 8)})
        CHECK(keys.translate(kOwner, near_miss, region.address(), 1, 0).denial ==
              Denial::unknown_key);

    // Right or wrong, a guess at another PD's key learns nothing of its range, rights or low byte.
    const Accessor stranger{kOtherPd, 20};
    CHECK(keys.translate(stranger, region.key, region.address(), 1, 0).denial == Denial::other_pd);
    CHECK(keys.why_denied(stranger, 0x6500, 0, 999, IBV_ACCESS_REMOTE_WRITE) ==
          "has key 0x6500, which belongs to another PD");
    CHECK(keys.why_denied(stranger, 0x6501, region.address(), 1, 0) ==
          "has key 0x6501, which belongs to another PD");
}

TEST_CASE("A window narrows a region, and holds it open") {
    Node node(1);
    const KeyTable& keys = node.tables.keys;
    Region& region = node.add_region(100, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
    const auto type = GENERATE(IBV_MW_TYPE_1, IBV_MW_TYPE_2);
    const uint32_t key = node.add_window(KeyKind(type)) | 9;
    abi::SendWqe::Bind request{region.address(10),      91,  region.key, key,
                               IBV_ACCESS_REMOTE_WRITE, type};
    CHECK(!keys.bind(kOwner, request, key));
    CHECK(keys.why_not_bound(kOwner, request) == "ends 1 bytes past MR 0x6500");
    request.length = 20;
    CHECK(!keys.bind({kOtherPd}, request, key));
    REQUIRE(keys.bind(kOwner, request, key));

    const auto denial = [&](const Accessor& who, uint64_t length, uint32_t right) {
        return keys.translate(who, key, region.address(10), length, right).denial;
    };
    CHECK(denial(kOwner, 20, IBV_ACCESS_REMOTE_WRITE) == Denial::none);
    CHECK(denial(kOwner, 21, IBV_ACCESS_REMOTE_WRITE) == Denial::out_of_range);
    CHECK(denial(kOwner, 1, IBV_ACCESS_REMOTE_READ) == Denial::no_right);
    CHECK(denial(kOwner, 1, 0) == Denial::unknown_key);
    CHECK(denial({kPd, 21}, 1, IBV_ACCESS_REMOTE_WRITE) ==
          (type == IBV_MW_TYPE_1 ? Denial::none : Denial::other_qp));
    CHECK(!region.entry.close());

    request.length = 0;
    CHECK((type == IBV_MW_TYPE_1 ? keys.bind(kOwner, request, key) : keys.invalidate(kOwner, key)));
    CHECK(denial(kOwner, 1, IBV_ACCESS_REMOTE_WRITE) == Denial::unknown_key);
    CHECK(region.entry.close());
    request.length = 20;
    CHECK(!keys.bind(kOwner, request, key));
}

TEST_CASE("Neighbouring copies become one piece of one call, and the last word lands last") {
    Recorder space;
    FailureLog client;
    Frame from(100);
    Frame to(100);
    std::iota(from.begin(), from.end(), 1);
    const StoreOrder order = GENERATE(StoreOrder::program, StoreOrder::weak);
    Queue dma(order);
    dma.write(space.at(to.data()), std::span(from).first(50), {&client});
    dma.write(space.at(&to[50]), std::span(from).last(50), {&client});
    dma.order_last_word();
    CHECK(space.calls.empty());
    dma.run();
    dma.report_failures();
    CHECK(to == from);
    // A fence can stand only between two calls.
    CHECK(space.calls == std::vector<size_t>(order == StoreOrder::weak ? 2 : 1, 1));
    CHECK(space.sizes == std::vector<size_t>{50, 46, 4});
}

TEST_CASE("A fault stops its own client's later copies, and nobody else's") {
    Recorder space;
    FailureLog clients[2];
    const uint8_t one[] = {1};
    Frame to(6);
    space.memory.unmap({space.at(&to[2]).value, 1});
    Queue dma;
    for (uint32_t i = 0; i < to.size(); ++i) dma.write(space.at(&to[i]), one, {&clients[i % 2], i});
    dma.run();
    dma.report_failures();
    CHECK(to == Frame{1, 1, 0, 1, 0, 1});
    CHECK(clients[0].failures == std::vector<uint32_t>{2});
    CHECK(clients[1].failures.empty());
}

TEST_CASE("Reads that are close together become one piece, and writes never do") {
    Recorder space;
    FailureLog client;
    Frame theirs(8192);
    std::iota(theirs.begin(), theirs.end(), 0);
    Frame ours(4);
    const size_t offsets[] = {1, 70, 200, 8000};
    Queue dma;
    for (size_t i = 0; i < 4; ++i)
        dma.read(space.at(&theirs[offsets[i]]), {&ours[i], 1}, {&client});
    for (size_t i = 0; i < 4; ++i)
        dma.write(space.at(&theirs[offsets[i] + 1]), {&ours[i], 1}, {&client});
    dma.run();
    dma.report_failures();
    CHECK(ours == Frame{1, 70, 200, 8000 % 256});
    CHECK(space.calls == std::vector<size_t>{2, 4});
}

TEST_CASE("A batch of atomics acts as if one at a time, also on a word with two addresses") {
    constexpr size_t kPage = 4096;
    const Fd file(::memfd_create("words", 0));
    REQUIRE(::ftruncate(file.get(), kPage) == 0);
    const Mapping views[] = {{file.get(), kPage}, {file.get(), kPage}};
    LocalMemory space;
    FailureLog client;
    Queue dma;
    std::mt19937 dice(1);
    std::array<uint64_t, 4> model{};
    std::array<Atomic, 300> operations;
    std::vector<uint64_t> expected;
    for (Atomic& operation : operations) {
        const size_t word = dice() % model.size();
        operation = {dice() % 2 == 0, model[word] + dice() % 2, dice() % 100};
        const uint8_t* address = views[dice() % 8 == 0].data() + word * sizeof(uint64_t);
        dma.atomic({&space, reinterpret_cast<uint64_t>(address)}, operation, {&client});
        expected.push_back(model[word]);
        if (!operation.compare_and_swap)
            model[word] += operation.operand;
        else if (model[word] == operation.compare)
            model[word] = operation.operand;
    }
    dma.run();
    dma.report_failures();
    CHECK(std::ranges::equal(operations, expected, {}, &Atomic::original));
    CHECK(std::memcmp(views[0].data(), model.data(), sizeof model) == 0);
}

TEST_CASE("Atomics up to a word that cannot be written are applied once, and later ones never") {
    // The second word is readable only.
    struct HalfWritable final : AddressSpace {
        size_t transfer(Direction direction, std::span<const iovec> local,
                        std::span<const iovec> remote) override {
            if (direction == Direction::write) memory.unmap({address(1), sizeof(uint64_t)});
            const size_t moved = memory.transfer(direction, local, remote);
            memory.unmap({});
            return moved;
        }
        uint64_t address(size_t word) const { return reinterpret_cast<uint64_t>(&words[word]); }
        LocalMemory memory;
        uint64_t words[2]{};
    } space;
    FailureLog clients[2];
    const bool same_client = GENERATE(false, true);
    std::array<Atomic, 3> adds{{{.operand = 1}, {.operand = 1}, {.operand = 1}}};
    Queue dma;
    dma.atomic({&space, space.address(0)}, adds[0], {&clients[0], 0});
    dma.atomic({&space, space.address(1)}, adds[1], {&clients[0], 1});
    dma.atomic({&space, space.address(0)}, adds[2], {&clients[same_client ? 0 : 1], 2});
    dma.run();
    dma.report_failures();
    CHECK(clients[0].failures == std::vector<uint32_t>{1});
    CHECK(space.words[0] == (same_client ? 1 : 2));
}

TEST_CASE("A mapped file goes by the program's addresses, and survives being truncated") {
    constexpr uint64_t kAddress = 0x7000123;
    constexpr size_t kSize = 1 << 18;
    const Fd file(::memfd_create("region", 0));
    REQUIRE(::ftruncate(file.get(), kSize) == 0);
    MappedFile space(file, {kAddress, kSize - 5000, 5000, true});
    FailureLog client;
    Queue dma;
    const uint8_t sent[] = {1, 2, 3};
    REQUIRE(::ftruncate(file.get(), kSize / 2) == 0);
    dma.write({&space, kAddress + 7}, sent, {&client, 0});
    dma.write({&space, kAddress + kSize / 2}, sent, {&client, 1});
    dma.run();
    dma.report_failures();
    CHECK(client.failures == std::vector<uint32_t>{1});
    Frame found(3);
    REQUIRE(::pread(file.get(), found.data(), found.size(), 5007) == 3);
    CHECK(found == Frame{1, 2, 3});
}

TEST_CASE("Atomics from several workers lose no update") {
    constexpr uint64_t kEach = 20000;
    LocalMemory space;
    uint64_t word = 0;
    const auto work = [&] {
        FailureLog client;
        const auto dma = std::make_unique<Queue>();
        for (uint64_t i = 0; i < kEach; ++i) {
            Atomic add{.operand = 1};
            dma->atomic({&space, reinterpret_cast<uint64_t>(&word)}, add, {&client});
            dma->run();
            dma->report_failures();
        }
    };
    std::thread other(work);
    work();
    other.join();
    CHECK(word == 2 * kEach);
}

TEST_CASE("Both ways into a process stop at an unmapped page, and at revocation") {
    const size_t page = ::sysconf(_SC_PAGESIZE);
    auto* pages = static_cast<uint8_t*>(
        ::mmap(nullptr, 3 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    REQUIRE(pages != MAP_FAILED);
    // Another user's process is reached through its descriptor.
    const uid_t user = ::geteuid() + GENERATE(0, 1);
    ProcessMemory process({::getpid(), user, 0}, Fd(::open("/proc/self/mem", O_RDWR)),
                          reinterpret_cast<uint64_t>(pages));
    Frame data(page / 2, 7);
    FailureLog clients[3];
    const auto dma = std::make_unique<Queue>();
    const auto at = [&](size_t offset) {
        return Address{&process, reinterpret_cast<uint64_t>(pages + offset)};
    };

    for (uint32_t i = 0; i < 3; ++i)
        dma->write(at(page / 4 + i * data.size()), data, {&clients[0], i});
    dma->write(at(2 * page), data, {&clients[1]});
    ::munmap(pages + page, page);
    dma->run();
    dma->report_failures();
    CHECK(clients[0].failures == std::vector<uint32_t>{1});
    CHECK(clients[1].failures.empty());
    CHECK(pages[page / 4] + pages[2 * page] == 14);

    process.revoke();
    dma->read(at(0), data, {&clients[2]});
    dma->run();
    dma->report_failures();
    CHECK(clients[2].failures.size() == 1);
    ::munmap(pages, page);
    ::munmap(pages + 2 * page, page);
}

TEST_CASE("No other descriptor is taken for a process's memory") {
    const char* path =
        GENERATE("/dev/zero", "/proc/self/comm", "/proc/self/environ", "/proc/self/pagemap");
    Fd file(::open(path, O_RDONLY));
    REQUIRE(file);
    try {
        const ProcessMemory process({::getpid(), ::geteuid() + 1, 0}, std::move(file), 0);
        FAIL(path);
    } catch (const Error& error) {
        CHECK(std::string_view(error.what()).ends_with("is not its /proc/self/mem"));
    }
}

TEST_CASE("A PID is not followed once the program that gave it has gone") {
    // The child's file stands for the program that had this process's number before.
    const pid_t child = ::fork();
    if (child == 0) ::_exit(::pause());
    uint8_t byte = 0;
    const auto path = fmt::format("/proc/{}/mem", child);
    ProcessMemory process({::getpid(), ::geteuid(), 0}, Fd(::open(path.c_str(), O_RDWR)),
                          reinterpret_cast<uint64_t>(&byte));
    uint8_t value = 1;
    const iovec local{&value, 1};
    const iovec remote{&byte, 1};
    CHECK(process.transfer(Direction::write, {&local, 1}, {&remote, 1}) == 1);
    ::kill(child, SIGKILL);
    ::waitpid(child, nullptr, 0);
    ::usleep(200);
    value = 2;
    CHECK(process.transfer(Direction::write, {&local, 1}, {&remote, 1}) == 0);
    CHECK(byte == 1);
}

}  // namespace uroce::test
