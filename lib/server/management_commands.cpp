// The commands that concern the daemon, a device or a whole context.
#include <fcntl.h>
#include <sys/mman.h>

#include "base/pipe.hpp"
#include "base/text.hpp"
#include "objects/attributes.hpp"
#include "objects/context.hpp"
#include "server/server.hpp"
#include "server/status.hpp"

namespace uroce::server {
namespace {

// In the order of abi::ContextDescriptor.
void lend_context_descriptors(Call& call) {
    const objects::Context& context = call.context();
    call.lent = {context.async_events.program_end(), context.device.services.life_sign.descriptor(),
                 call.memory()->status_file.get()};
    for (const Fd& event : context.wake_events()) call.lent.push_back(event.get());
}

}  // namespace

abi::ListDevices::Reply handle(Call& call, const abi::ListDevices& request) {
    Server& server = call.session.server;
    abi::ListDevices::Reply reply{};
    for (const objects::Device& device : server.devices) {
        abi::ListDevices::Device& entry = reply.devices[reply.count++];
        set_text(entry.name, device.name());
        entry.guid = device.guid;
    }
    set_text(reply.sysfs_root, server.sysfs(request.refresh_counters));
    return reply;
}

abi::Hold::Reply handle(Call& call, const abi::Hold& request) {
    return call.session.server.hold(call.session, request);
}

abi::Empty handle(Call& call, const abi::Retire& /*request*/) {
    call.returned.push_back(call.session.server.retire(call.session));
    return {};
}

abi::FlushCapture::Reply handle(Call& call, const abi::FlushCapture& /*request*/) {
    return {call.session.server.flush_capture()};
}

abi::Empty handle(Call& call, const abi::Status& /*request*/) {
    const std::string json = status_json(call.session.server, call.session.viewer);
    const Fd& file =
        call.returned.emplace_back(check(::memfd_create("status", MFD_CLOEXEC), "make a file"));
    check(::pwrite(file.get(), json.data(), json.size(), 0), "write the status");
    return {};
}

abi::Empty handle(Call& call, const abi::Follow& request) {
    Session& session = call.session;
    session.follower.emplace(session.server.services.explanations, session.viewer, request.run);
    call.returned.push_back(session.follower->take_reader());
    return {};
}

abi::EndFollow::Reply handle(Call& call, const abi::EndFollow& /*request*/) {
    auto& follower = call.session.follower;
    if (!follower) fail(EINVAL, "this connection follows no run");
    const auto sessions = call.session.server.sessions;
    for (const auto& [address, session] : sessions)
        if (session->run == follower->run && address != &call.session) session->reap();
    const uint64_t misuses = follower->misuses();
    follower.reset();
    return {misuses};
}

abi::Empty handle(Call& call, const abi::ChangeAddress& request) {
    objects::Device& device = call.session.server.device(text_of(request.device));
    addressing::Address address{wire::Gid::from_bytes(request.ip), request.prefix_length,
                                wire::VlanId(request.vlan)};
    if (const auto mac = wire::load_raw<wire::Mac>(request.mac); mac != wire::Mac{})
        address.mac = mac;
    if (const auto gateway = wire::Gid::from_bytes(request.gateway); gateway != wire::Gid{})
        address.gateway = gateway;
    request.add ? device.add_address(address) : device.delete_address(address.ip, address.vlan);
    return {};
}

abi::Empty handle(Call& call, const abi::SetLink& request) {
    call.session.server.device(text_of(request.device)).plug(request.up);
    return {};
}

abi::Empty handle(Call& call, const abi::ChangeFaults& request) {
    using enum abi::ChangeFaults::Action;
    Server& server = call.session.server;
    if (request.action == add) server.add_fault(fault::parse_rule(text_of(request.rule)));
    if (request.action == seed) server.services.faults.seed(request.seed);
    if (request.action == clear) server.services.faults.clear();
    server.update_post_faults();
    return {};
}

abi::Empty handle(Call& call, const abi::Capture& request) {
    Server& server = call.session.server;
    if (call.session.capture) fail(EBUSY, "this connection is capturing already");
    std::optional<unsigned> only;
    if (request.device[0]) only = server.device(text_of(request.device)).index;

    auto [reader, writer] = Pipe::for_bytes();
    call.returned.push_back(std::move(reader));
    check(::fcntl(writer.get(), F_SETFL, O_NONBLOCK), "set up a pipe");
    ::fcntl(writer.get(), F_SETPIPE_SZ, 1 << 20);
    call.session.capture = server.start_capture(std::move(writer), only);
    return {};
}

abi::OpenDevice::Reply handle(Call& call, const abi::OpenDevice& request) {
    Session& session = call.session;
    session.run = request.run;
    objects::Device& device = session.server.device(text_of(request.device));
    device.services.faults.judge_call("open_device", device.name());
    auto context = std::make_shared<objects::Context>(device, session.owner(), session.account);
    session.enter(context, request.process, std::move(call.received));
    lend_context_descriptors(call);
    return {context->token, static_cast<uint32_t>(context->wake_events().size()),
            device.services.workers.front().never_yields, context->doorbells()};
}

abi::Empty handle(Call& call, const abi::JoinContext& request) {
    std::shared_ptr<Session> member;
    for (const auto& [address, session] : call.session.server.sessions) {
        if (!session->context || session->context->token != request.token) continue;
        if (!member || session->belongs_to(request.process)) member = session;
    }
    if (!member) fail(ENODEV, "the context has ended");
    if (member->belongs_to(request.process)) {
        call.session.take_over(*member);
    } else {
        call.session.enter(member->context, request.process, std::move(call.received));
    }
    lend_context_descriptors(call);
    return {};
}

abi::Empty handle(Call& call, const abi::CloseContext& request) {
    request.has_forked ? call.session.release_memory() : call.session.leave();
    return {};
}

abi::Empty handle(Call& call, const abi::OpenReplyPage& /*request*/) {
    call.returned.push_back(make_shared_memory("uroce-replies", sizeof(abi::ReplyPage)));
    call.session.reply_page = Mapping(call.returned.back().get(), sizeof(abi::ReplyPage));
    return {};
}

abi::MapChunk::Reply handle(Call& call, const abi::MapChunk& request) {
    const objects::Arena::Chunk& chunk = call.context().arena.chunk(request.chunk);
    call.lent.push_back(chunk.file.get());
    return {chunk.mapping.size()};
}

abi::Empty handle(Call& call, const abi::Report& request) {
    call.context().device.services.explanations.add(
        call.session.owner(), request.misuse ? abi::Blame::program : abi::Blame::elsewhere,
        std::string(text_of(request.text)));
    return {};
}

abi::Empty handle(Call& call, const abi::Consult& request) {
    const auto post = static_cast<size_t>(request.post);
    if (post >= abi::kPostCount) fail(EINVAL, "there is no kind of post {}", post);
    const objects::Device& device = call.context().device;
    device.services.faults.judge_call(abi::kFallibleVerbs[post], device.name());
    return {};
}

ibv_device_attr_ex handle(Call& call, const abi::QueryDevice& /*request*/) {
    return objects::device_attributes(call.context().device);
}

ibv_port_attr handle(Call& call, const abi::QueryPort& /*request*/) {
    objects::Device& device = call.context().device;
    ibv_port_attr attributes = objects::port_attributes(device);
    for (const auto& [name, value] : device.counters()) {
        if (name == "rx_drop_pkey") attributes.bad_pkey_cntr = value;
        if (name == "rx_drop_qkey") attributes.qkey_viol_cntr = value;
    }
    return attributes;
}

abi::QueryGids::Reply handle(Call& call, const abi::QueryGids& /*request*/) {
    return objects::gid_table(call.context().device);
}

abi::Destroy::Reply handle(Call& call, const abi::Destroy& request) {
    return call.context().destroy(request.handle);
}

}  // namespace uroce::server
