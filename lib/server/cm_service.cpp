#include "server/cm_service.hpp"

#include <ifaddrs.h>

#include "base/text.hpp"
#include "server/server.hpp"

namespace uroce::server {
namespace {

constexpr Duration kListenGrace = std::chrono::milliseconds(50);
constexpr unsigned kMostRequestsHeld = 64;

constexpr wire::Opcode kMadOpcode = wire::opcode(wire::Service::ud, wire::Operation::send_only);
// How long a daemon that is ending waits for the answers to its DREQs.
constexpr Duration kDrepWait = std::chrono::seconds(1);

}  // namespace

CmService::CmService(Server& server)
    : server_(server),
      manager_(*this, std::random_device()()),
      abandoned_(server.services.loop, pipes_.descriptor(), [this] { close_abandoned(); }) {
    for (objects::Device& device : server.devices) {
        device.on_management_datagram = [this, &device](const wire::Packet& packet, uint8_t gid) {
            receive(device.index, packet, gid);
        };
    }
    server.services.loop.add_ticker([this](Time now) { return tick(now); });
}

std::string CmService::serve(Call& call, abi::Op op, std::string_view request) {
    if (op == abi::CmCommand::kOp) {
        return run_command<abi::CmCommand>(
            request, [&](const abi::CmCommand& command) { return execute(call, command); });
    }
    if (op != abi::OpenCmChannel::kOp)
        fail(EOPNOTSUPP, "there is no command {}", static_cast<uint32_t>(op));
    return run_command<abi::OpenCmChannel>(
        request, [&](const abi::OpenCmChannel& command) { return open(call, command); });
}

abi::Empty CmService::open(Call& call, const abi::OpenCmChannel& command) {
    cm::DeviceChoice choice;
    if (command.device[0]) choice = server_.device(text_of(command.device)).index;
    CmPipes::Opened opened = pipes_.open(*call.session.account);
    try {
        manager_.open_channel(opened.channel, call.session.peer.pid, choice);
    } catch (const Error&) {
        pipes_.close(opened.channel);
        throw;
    }
    call.returned.push_back(std::move(opened.read_end));
    return {};
}

abi::CmCommand::Reply CmService::execute(const Call& call, const abi::CmCommand& command) {
    // A port must be free as soon as its holder has exited, even if the event loop has yet to hear.
    if (command.code == RDMA_USER_CM_CMD_BIND_IP || command.code == RDMA_USER_CM_CMD_LISTEN)
        close_abandoned();

    const std::vector<Fd>& ends = call.received;
    if (ends.empty()) fail(EBADF, "the command came without its event channel");
    cm::Manager::Call from{.caller = {call.session.peer.uid, call.session.peer.pid, command.run},
                           .channel = pipes_.identify(ends[0]),
                           .now = Clock::now()};
    if (ends.size() > 1) from.old_channel = pipes_.identify(ends[1]);

    const abi::CmCommand::Reply reply = manager_.execute(from, command.code, command.arguments);
    refresh(from.channel, ends[0]);
    if (from.old_channel) refresh(*from.old_channel, ends[1]);
    return reply;
}

// A program takes a byte from the pipe when it asks for an event, and other commands withdraw
// events.
void CmService::refresh(cm::ChannelId channel, const Fd& read_end) const {
    if (manager_.has_events(channel))
        pipes_.keep_readable(channel);
    else
        pipes_.make_unreadable(channel, read_end);
}

void CmService::close(cm::ChannelId channel) {
    manager_.close_channel(channel, Clock::now());
    pipes_.close(channel);
}

void CmService::close_abandoned() {
    while (const auto channel = pipes_.any_abandoned()) close(*channel);
}

void CmService::close_all() {
    while (const auto channel = pipes_.any()) close(*channel);
    // A port that closes loses the frames that it still holds.
    server_.services.loop.run_until([this] { return census().connections == 0; },
                                    Clock::now() + kDrepWait);
}

void CmService::receive(unsigned device, const wire::Packet& packet, uint8_t gid_index) {
    const wire::Headers& headers = packet.headers;
    if (headers.opcode == kMadOpcode && headers.qkey == wire::kGsiQkey &&
        wire::matches_default_pkey(headers.pkey))
        deliver(device, gid_index, packet.envelope, packet.payload, Clock::now() + kListenGrace);
    else
        ++misaddressed_;
}

// Programs such as qperf and perftest tell their peer to connect, and only then listen. On hardware
// the peer takes too long over its QP to get there first.
void CmService::deliver(unsigned device, uint8_t gid_index, const wire::Envelope& envelope,
                        wire::Bytes mad, Time deadline) {
    const Time now = Clock::now();
    if (now >= deadline || requests_held_ == kMostRequestsHeld ||
        !manager_.comes_before_listen(device, mad))
        return manager_.receive(device, gid_index, envelope, mad, now);
    server_.services.loop.after(std::chrono::milliseconds(1),
                                [=, this, copy = std::vector(mad.begin(), mad.end())] {
                                    --requests_held_;
                                    deliver(device, gid_index, envelope, copy, deadline);
                                });
    ++requests_held_;
}

Time CmService::tick(Time now) {
    if (manager_.next_deadline() > now) return manager_.next_deadline();
    manager_.expire(now);
    // That may have started ARP, and the devices' tickers have run already. So go round again.
    return now;
}

unsigned CmService::device_count() const { return server_.devices.size(); }

cm::DeviceView CmService::device(unsigned index) {
    objects::Device& device = server_.devices[index];
    return {be64toh(device.guid), device.active_mtu(), device.stack()};
}

bool CmService::kernel_has(const cm::Endpoint& address) const {
    ifaddrs* first = nullptr;
    check(::getifaddrs(&first), "list the host's addresses");
    const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, ::freeifaddrs);
    for (const ifaddrs* entry = first; entry; entry = entry->ifa_next) {
        const auto* own = reinterpret_cast<const sockaddr_in6*>(entry->ifa_addr);
        if (own && own->sin6_family == address.family && cm::Endpoint::from(*own).ip == address.ip)
            return true;
    }
    return false;
}

// Connecting a UDP socket looks up the route, and sends nothing.
bool CmService::kernel_has_route_to(const cm::Endpoint& address) const {
    const Fd socket(::socket(address.family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    const sockaddr_in6 to = address.to_sockaddr();
    return socket &&
           ::connect(socket.get(), reinterpret_cast<const sockaddr*>(&to), sizeof to) == 0;
}

void CmService::send(unsigned device, const addressing::Path& path, const cm::Mad& mad) {
    server_.devices[device].send_datagram(path,
                                          {.opcode = kMadOpcode,
                                           .destination_qp = wire::Qpn::gsi,
                                           .psn = std::exchange(next_psn_, next_psn_ + 1),
                                           .qkey = wire::kGsiQkey,
                                           .source_qp = wire::Qpn::gsi},
                                          mad);
}

void CmService::explain(const cm::Caller& to, abi::Blame blame, std::string text) {
    server_.services.explanations.add(owner_of(to), blame, std::move(text));
}

}  // namespace uroce::server
