#include "control/session.hpp"

#include <poll.h>
#include <sys/syscall.h>

#include "addressing/ip.hpp"
#include "control/context.hpp"
#include "control/server.hpp"

namespace uroce::control {
namespace {

// Its socket, its process, that one's memory, and its explanations.
constexpr size_t kDescriptorsPerSession = 4;

// Running out of something, or asking what is supported, is no misuse.
abi::Blame blame_for(int error) {
    const bool misuse = error == EINVAL || error == EBUSY || error == ENOENT || error == EFAULT;
    return misuse ? abi::Blame::program : abi::Blame::elsewhere;
}

}  // namespace

Context& Call::context() const {
    if (!session.context) fail(EBADF, "this connection has no open device");
    return *session.context;
}

Session::Session(Server& server, Fd& socket, bool manages)
    : server(server),
      peer(abi::peer_of(socket.get())),
      viewer{peer.uid, manages},
      account(server.accounts.of(peer, manages)),
      descriptors_(account->claim_descriptors(kDescriptorsPerSession)),
      socket_(std::move(socket)),
      process_(static_cast<int>(::syscall(SYS_pidfd_open, peer.pid, 0))) {
    EventLoop& loop = server.services.loop;
    readable_.emplace(loop, socket_.get(), [this] { on_readable(); });
    if (process_) process_end_.emplace(loop, process_.get(), [this] { on_process_end(); });
}

Session::~Session() {
    leave();
    if (capture) server.services.capture.stop(*capture);
}

void Session::enter(std::shared_ptr<Context> entered, Fd memory_file, uint64_t probe_address) {
    if (context) fail(EBUSY, "this connection already has an open device");
    // Only while we would hear of the process's end does its number surely mean that process.
    const pid_t watched_pid = process_end_ ? peer.pid : 0;
    memory = std::make_shared<memory::ProcessMemory>(ucred{watched_pid, peer.uid, peer.gid},
                                                     std::move(memory_file), probe_address);
    run = entered->owner.run;
    context = std::move(entered);
}

void Session::leave() {
    if (!context) return;
    // Its QPs go first, so that they do not fail on the memory and report that to their peers.
    if (context.use_count() == 1) context.reset();
    memory->revoke();
    server.services.await_workers();
    context.reset();
}

void Session::reap() {
    pollfd status{socket_.get(), POLLRDHUP};
    if (socket_ && ::poll(&status, 1, 0) == 1) disconnect();
}

void Session::on_readable() {
    const auto keep = shared_from_this();
    try {
        abi::Message message = abi::receive_message(socket_.get());
        if (awaiting_) return disconnect();
        execute(std::move(message), true);
    } catch (const Error& error) {
        if (error.code() == EAGAIN) return;
        if (error.code() != ECONNRESET) reply(error.code(), error.what());
        if (error.code() != EMFILE) disconnect();
    } catch (const std::bad_alloc&) {
        disconnect();  // or the program would wait for ever
    }
}

void Session::on_process_end() {
    const auto keep = shared_from_this();
    process_end_.reset();
    // A child may still have the connection, and be about to join the context.
    reap();
    if (memory) memory->revoke();
    end_if_over();
}

void Session::execute(abi::Message message, bool first_attempt) {
    const CommandInfo* command = find_command(message.header.code);
    Call call{*this, std::move(message.descriptors)};
    try {
        if (const abi::Op op{message.header.code}; op >= abi::Op::first_cm) {
            const std::string answer = server.cm->serve(call, op, message.body);
            return reply(0, answer, &call);
        }
        if (!command) fail(EOPNOTSUPP, "there is no command {}", message.header.code);
        if (command->who == CommandInfo::managers && !viewer.manages)
            fail(EPERM, "only root and the daemon's own user may manage its devices");
        if (context && first_attempt && !command->verb.empty())
            server.services.faults.judge_call(command->verb, context->device.name());
        const std::string answer = command->run(call, message.body);
        reply(0, answer, &call);
    } catch (const Unresolved& unresolved) {
        await(unresolved.path, std::move(message));
    } catch (const Blameless& error) {
        refuse(command, error, abi::Blame::elsewhere);
    } catch (const Error& error) {
        refuse(command, error, blame_for(error.code()));
    } catch (const std::bad_alloc&) {
        refuse(command, Error(ENOMEM, "the daemon is out of memory"), abi::Blame::elsewhere);
    } catch (const std::exception& error) {
        refuse(command, Error(EIO, error.what()), abi::Blame::elsewhere);
    }
}

void Session::await(const addressing::Path& path, abi::Message message) {
    awaiting_ = true;
    const auto resume = [weak = weak_from_this(), header = message.header,
                         body = std::move(message.body), path](bool reachable) {
        const auto session = weak.lock();
        if (!session || !session->context) return;
        session->awaiting_ = false;
        if (reachable) return session->execute({header, body}, false);
        const wire::Envelope& to = path.envelope;
        const std::string reason =
            fmt::format("found no MAC for {}: neither it nor its gateway answered {}",
                        addressing::describe(to.destination, to.ethernet.vlan),
                        to.destination.is_ipv4() ? "ARP" : "neighbor discovery");
        session->refuse(find_command(header.code), Error(ETIMEDOUT, reason), abi::Blame::elsewhere);
    };
    context->device.stack().when_resolved(path, resume);
}

void Session::refuse(const CommandInfo* command, const Error& error, abi::Blame blame) {
    std::string text = error.what();
    if (text.empty()) return reply(error.code(), text);
    const bool names_itself =
        text.starts_with("ibv_") || text.starts_with("modify QP") || text.starts_with("destroy");
    if (command && !command->verb.empty() && !names_itself)
        text = fmt::format("ibv_{}: {}", command->verb, text);
    if (context || (command && !command->verb.empty()))
        server.services.explanations.add(owner(), blame, text);
    reply(error.code(), text);
}

// A program that does not read its replies loses its connection.
void Session::reply(int error, std::string_view body, const Call* call) {
    std::vector<int> numbers;
    if (call) {
        numbers = call->lent;
        for (const Fd& descriptor : call->returned) numbers.push_back(descriptor.get());
    }
    try {
        abi::send_message(socket_.get(), error, std::as_bytes(std::span(body)), numbers);
    } catch (const Error&) {
        disconnect();
    }
}

void Session::disconnect() {
    readable_.reset();
    socket_ = Fd();
    leave();
    end_if_over();
}

void Session::end_if_over() {
    if (!socket_ && !(holds && process_end_)) server.forget(*this);
}

}  // namespace uroce::control
