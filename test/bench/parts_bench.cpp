// The parts that every frame or work request passes through. The argument is the payload's size.
#include <benchmark/benchmark.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "abi/rings.hpp"
#include "wire/icrc_kernels.hpp"

namespace uroce {
namespace {

using Buffer = std::array<uint8_t, wire::kMaxFrameSize>;

const wire::HeaderTemplate& path() {
    static const wire::HeaderTemplate headers(wire::Envelope{});
    return headers;
}

wire::OutgoingFrame write_frame(Buffer& buffer, size_t payload_size) {
    constexpr auto kRcWriteOnly = static_cast<wire::Opcode>(0x0a);
    return path().build(buffer, {.opcode = kRcWriteOnly, .length = uint32_t(payload_size)},
                        payload_size);
}

void build(benchmark::State& state) {
    Buffer buffer{};
    for ([[maybe_unused]] auto step : state)
        benchmark::DoNotOptimize(write_frame(buffer, state.range()));
}
BENCHMARK(build)->Arg(8)->Arg(4096);

void parse(benchmark::State& state) {
    Buffer buffer{};
    const wire::OutgoingFrame outgoing = write_frame(buffer, state.range());
    wire::Packet packet;
    for ([[maybe_unused]] auto step : state) {
        if (wire::parse(outgoing.frame, packet) != wire::Parsed::roce) {
            state.SkipWithError("the frame does not parse");
            break;
        }
    }
}
BENCHMARK(parse)->Arg(8)->Arg(4096);

// The second argument is the kernel: 0 for ISA-L, and then ours from the fastest on.
void icrc(benchmark::State& state) {
    std::vector<wire::IcrcKernel> kernels = wire::vector_icrc_kernels();
    kernels.insert(kernels.begin(), wire::portable_icrc);
    if (std::cmp_greater_equal(state.range(1), kernels.size()))
        return state.SkipWithError("this processor has no such kernel");
    const wire::IcrcKernel kernel = kernels[state.range(1)];
    Buffer buffer{};
    const wire::OutgoingFrame outgoing = write_frame(buffer, state.range());
    const wire::Bytes covered = outgoing.datagram.first(outgoing.datagram.size() - wire::kIcrcSize);
    const wire::VariantBits variant = wire::variant_bits(outgoing.network);
    for ([[maybe_unused]] auto step : state) benchmark::DoNotOptimize(kernel(covered, variant));
    state.SetBytesProcessed(state.iterations() * int64_t(covered.size()));
}
BENCHMARK(icrc)->ArgsProduct({{8, 256, 1024, 4096}, {0, 1, 2}});

// One call that writes 64 separate pieces of that size to a process's memory.
void process_vm(benchmark::State& state) {
    constexpr size_t kPieces = 64;
    const size_t size = state.range();
    // Zen 3 copies several times slower between nearly the same offsets in two pages.
    constexpr size_t kHalfPage = 2048;
    std::vector<uint8_t> memory(2 * size + kHalfPage);
    const std::vector<iovec> local(kPieces, {memory.data(), size});
    const std::vector<iovec> remote(kPieces, {&memory[size + kHalfPage], size});
    const pid_t self = ::getpid();
    for ([[maybe_unused]] auto step : state)
        ::process_vm_writev(self, local.data(), kPieces, remote.data(), kPieces, 0);
    state.SetItemsProcessed(state.iterations() * int64_t{kPieces});
}
BENCHMARK(process_vm)->Arg(8)->Arg(65536);

// One work request in and out of a send queue, on one core.
void ring(benchmark::State& state) {
    constexpr abi::RingLayout kLayout{.capacity = 128, .stride = abi::kCacheLine};
    alignas(abi::kCacheLine)
        std::array<uint8_t, sizeof(abi::RingHeader) + kLayout.capacity * kLayout.stride>
            memory{};
    const abi::Ring queue(memory.data(), kLayout);
    abi::SendWqe request{};
    uint32_t produced = 0;
    for ([[maybe_unused]] auto step : state) {
        std::memcpy(queue.slot(produced), &request, sizeof request);
        benchmark::DoNotOptimize(queue.publish_needs_doorbell(++produced));
        std::memcpy(&request, queue.slot(queue.header().produced.load() - 1), sizeof request);
    }
}
BENCHMARK(ring);

// Rings for as many QPs as the argument says, then collects them.
void doorbell(benchmark::State& state) {
    const auto bell = std::make_unique<abi::Doorbell>();
    for ([[maybe_unused]] auto step : state) {
        for (uint32_t qpn = 0; qpn < state.range(); ++qpn) bell->ring_needs_wake(qpn);
        bell->collect([](uint32_t qpn) { benchmark::DoNotOptimize(qpn); });
    }
    state.SetItemsProcessed(state.iterations() * state.range());
}
BENCHMARK(doorbell)->Arg(1)->Arg(10000);

}  // namespace
}  // namespace uroce

BENCHMARK_MAIN();
