#include <algorithm>

#include "server/commands.hpp"

namespace uroce::server {
namespace {

template <class Command>
std::string run(Call& call, std::string_view request) {
    return run_command<Command>(request,
                                [&](const Command& command) { return handle(call, command); });
}

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define ROW(Command, who, verb) {abi::Command::kOp, CommandInfo::who, verb, run<abi::Command>},
constexpr CommandInfo kCommands[] = {UROCE_COMMANDS(ROW)};
#undef ROW

}  // namespace

const CommandInfo* find_command(uint32_t op) {
    const auto* found = std::ranges::find(kCommands, abi::Op{op}, &CommandInfo::op);
    return found == std::end(kCommands) ? nullptr : found;
}

}  // namespace uroce::server
