// verbs-check: proves that a verbs device delivers the right bytes, once and in order.
// It uses plain libibverbs, so either end may be any RoCE device.
#include <csignal>
#include <cstdio>

#include "checker.hpp"
#include "memory.hpp"

namespace verbs_check {
namespace {

std::atomic<bool> stop_requested = false;

void agree_on_shape(Shape& shape, ibv_context* context, Exchange& exchange) {
    if (exchange.trade(shape) != shape) fail(EINVAL, "the two ends have different options");
    const ibv_mtu active = verbs::query_port(context).active_mtu;
    const ibv_mtu common = std::min(active, exchange.trade(active));
    if (shape.mtu == 0) shape.mtu = common;
    if (shape.type != IBV_QPT_UD) return;
    const uint32_t limit = verbs::bytes_of(static_cast<ibv_mtu>(shape.mtu));
    if (shape.min_size > limit) fail(EINVAL, "a datagram holds at most {} bytes", limit);
    shape.max_size = std::min(shape.max_size, limit);
}

// One whole round follows a signal, so success shows that the device still worked after it.
void run_rounds(const Options& options, Checker& checker, Exchange& exchange) {
    for (const int number : {SIGTERM, SIGINT})
        std::signal(number, [](int) { stop_requested = true; });
    const uroce::Time end = options.seconds > 0
                                ? uroce::Clock::now() + std::chrono::seconds(options.seconds)
                                : uroce::kNever;
    uint64_t round = 0;
    for (bool last = false; !last;) {
        last = ++round == options.rounds || stop_requested || uroce::Clock::now() > end;
        last |= exchange.trade(uint8_t{last});
        try {
            checker.run_round();
        } catch (const uroce::Error& error) {
            fail(error.code(), "round {}: {}", round, error.what());
        }
        if (round == 1) fmt::print("running\n");
    }
    // Each end succeeds only if the other's checks passed too.
    exchange.barrier();
    fmt::print("verified {} rounds, {} operations, {} bytes\n", round, checker.operations(),
               checker.bytes());
}

void run(Options options) {
    const verbs::Context context = verbs::open_device(options.device);
    Exchange exchange(options);
    agree_on_shape(options.shape, context.get(), exchange);
    with_memory(options.memory, Layout(options.shape).size(), [&](uint8_t* region) {
        Checker checker(options, context.get(), region, exchange);
        run_rounds(options, checker, exchange);
    });
}

}  // namespace
}  // namespace verbs_check

int main(int argc, char** argv) try {
    std::setvbuf(stdout, nullptr, _IOLBF, 0);
    if (const auto options = verbs_check::parse_options(argc, argv)) verbs_check::run(*options);
    return 0;
} catch (const std::exception& error) {
    std::fprintf(stderr, "verbs-check: %s\n", error.what());
    return 1;
}
