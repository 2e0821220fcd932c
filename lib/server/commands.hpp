// One function for each command. It returns the reply, or throws the error with its reason.
#pragma once

#include <vector>

#include "abi/commands.hpp"
#include "base/error.hpp"
#include "base/fd.hpp"
#include "objects/client_memory.hpp"
#include "objects/context.hpp"

namespace uroce::server {

class Session;

struct Call {
    Session& session;
    std::vector<Fd> received;
    // The reply brings both: descriptors that stay open here, then those that are given away.
    std::vector<int> lent;
    std::vector<Fd> returned;

    objects::Context& context() const;
    const std::shared_ptr<objects::ClientMemory>& memory() const;
    Fd take_descriptor() { return received.empty() ? Fd() : std::move(received.front()); }
};

// clang-format off
// The command, who may give it, and the verb by which `fail` rules and explanations name it.
#define UROCE_COMMANDS(COMMAND)                              \
    COMMAND(ListDevices, anybody, "")                        \
    COMMAND(Hold, anybody, "")                               \
    COMMAND(Retire, managers, "")                            \
    COMMAND(FlushCapture, managers, "")                      \
    COMMAND(Status, anybody, "")                             \
    COMMAND(Follow, anybody, "")                             \
    COMMAND(EndFollow, anybody, "")                          \
    COMMAND(ChangeAddress, managers, "")                     \
    COMMAND(SetLink, managers, "")                           \
    COMMAND(ChangeFaults, managers, "")                      \
    COMMAND(Capture, managers, "")                           \
    COMMAND(OpenReplyPage, anybody, "")                      \
    COMMAND(OpenDevice, anybody, "open_device")              \
    COMMAND(JoinContext, anybody, "")                        \
    COMMAND(CloseContext, anybody, "")                       \
    COMMAND(MapChunk, anybody, "")                           \
    COMMAND(Report, anybody, "")                             \
    COMMAND(Consult, anybody, "")                            \
    COMMAND(QueryDevice, anybody, "query_device")            \
    COMMAND(QueryPort, anybody, "query_port")                \
    COMMAND(QueryGids, anybody, "")                          \
    COMMAND(Destroy, anybody, "")                            \
    COMMAND(AllocPd, anybody, "alloc_pd")                    \
    COMMAND(RegisterRegion, anybody, "reg_mr")               \
    COMMAND(ReregisterRegion, anybody, "rereg_mr")           \
    COMMAND(AliasRegion, anybody, "")                        \
    COMMAND(BeginChange, anybody, "")                        \
    COMMAND(YieldUserfaults, anybody, "")                    \
    COMMAND(Scatter, anybody, "")                            \
    COMMAND(Locate, anybody, "advise_mr")                    \
    COMMAND(AllocWindow, anybody, "alloc_mw")                \
    COMMAND(AllocDeviceMemory, anybody, "alloc_dm")          \
    COMMAND(OpenXrcd, anybody, "open_xrcd")                  \
    COMMAND(CreateChannel, anybody, "create_comp_channel")   \
    COMMAND(CreateCq, anybody, "create_cq")                  \
    COMMAND(ResizeCq, anybody, "resize_cq")                  \
    COMMAND(CreateSrq, anybody, "create_srq")                \
    COMMAND(ModifySrq, anybody, "modify_srq")                \
    COMMAND(CreateQp, anybody, "create_qp")                  \
    COMMAND(OpenQp, anybody, "open_qp")                      \
    COMMAND(ModifyQp, anybody, "modify_qp")                  \
    COMMAND(QueryQp, anybody, "query_qp")                    \
    COMMAND(CreateAh, anybody, "create_ah")                  \
    COMMAND(ChangeMembership, anybody, "attach_mcast")
// clang-format on

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define UROCE_DECLARE(Command, who, verb) abi::Command::Reply handle(Call&, const abi::Command&);
UROCE_COMMANDS(UROCE_DECLARE)
#undef UROCE_DECLARE

struct CommandInfo {
    enum Who : uint8_t { anybody, managers };

    abi::Op op;
    Who who;
    std::string_view verb;
    std::string (*run)(Call& call, std::string_view request);
};

// Null if there is no such command.
const CommandInfo* find_command(uint32_t op);

// For CommandInfo::run: turns a request's bytes into those of its reply.
template <class Command, class Handler>
std::string run_command(std::string_view request, Handler handler) {
    Command command{};
    if (request.size() != sizeof command) fail(EPROTO, "a command has the wrong size");
    std::memcpy(&command, request.data(), request.size());
    auto reply = handler(command);
#if __has_builtin(__builtin_clear_padding)
    // What lies between the fields is the daemon's stack.
    __builtin_clear_padding(&reply);
#endif
    return {reinterpret_cast<const char*>(&reply), sizeof reply};
}

}  // namespace uroce::server
