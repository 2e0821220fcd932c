#include "server/session.hpp"

#include <poll.h>
#include <sys/syscall.h>

#include "addressing/ip.hpp"
#include "objects/context.hpp"
#include "objects/unresolved.hpp"
#include "server/server.hpp"

namespace uroce::server {
namespace {

using namespace std::chrono_literals;

// The socket, a pidfd, /proc/PID/mem, the memory status file, and a socket for explanations.
constexpr size_t kDescriptorsPerSession = 5;

// Running out of something, or asking what is supported, is no misuse.
abi::Blame blame_for(int error) {
    const bool misuse = error == EINVAL || error == EBUSY || error == ENOENT || error == EFAULT;
    return misuse ? abi::Blame::program : abi::Blame::elsewhere;
}

}  // namespace

objects::Context& Call::context() const {
    if (!session.context) fail(EBADF, "this connection has no open device");
    return *session.context;
}

const std::shared_ptr<objects::ClientMemory>& Call::memory() const {
    if (!session.memory) fail(EBADF, "this connection has no open device");
    return session.memory;
}

Session::Session(Server& server, Fd& socket, bool manages)
    : server(server),
      peer(abi::peer_of(socket.get())),
      viewer{peer.uid, manages},
      account(server.accounts.of(peer, manages)),
      descriptors_(account->claim_descriptors(kDescriptorsPerSession)),
      socket_(std::move(socket)),
      process_(static_cast<int>(::syscall(SYS_pidfd_open, peer.pid, 0))) {
    objects::EventLoop& loop = server.services.loop;
    readable_.emplace(loop, socket_.get(), [this] { on_readable(); });
    if (process_) process_end_.emplace(loop, process_.get(), [this] { on_process_end(); });
}

Session::~Session() {
    leave();
    if (capture) server.services.capture.stop(*capture);
}

void Session::enter(std::shared_ptr<objects::Context> entered, const abi::Process& process,
                    std::vector<Fd> descriptors) {
    if (context) fail(EBUSY, "this connection already has an open device");
    // A PID can be reused, so copy by PID only while a pidfd would tell us of the process's end.
    const pid_t watched_pid = process_end_ ? peer.pid : 0;
    memory = std::make_shared<objects::ClientMemory>(server.services, *account,
                                                     ucred{watched_pid, peer.uid, peer.gid},
                                                     process, std::move(descriptors));
    outlives_connection_ = process.outlives_connection;
    run = entered->owner.run;
    context = std::move(entered);
}

bool Session::belongs_to(const abi::Process& process) const {
    return memory && memory->process->id == process.token;
}

void Session::take_over(Session& earlier) {
    if (context) fail(EBUSY, "this connection already has an open device");
    memory = std::move(earlier.memory);
    outlives_connection_ = earlier.outlives_connection_;
    run = earlier.run;
    // A child may still have the earlier connection.
    context = earlier.context;
    if (!earlier.socket_) earlier.disconnect();
}

void Session::release_memory() {
    if (!memory) return;
    memory->space.revoke();
    server.services.await_workers();
    memory.reset();
}

void Session::leave() {
    // Its QPs go first, so that they do not fail on the memory and report that to their peers.
    if (context.use_count() == 1) context.reset();
    release_memory();
    context.reset();
}

void Session::reap() {
    pollfd status{socket_.get(), POLLRDHUP};
    if (!socket_ || ::poll(&status, 1, 0) == 1) on_hang_up();
}

void Session::on_readable() {
    const auto keep = shared_from_this();
    try {
        execute(abi::receive_message(socket_.get()), nullptr);
    } catch (const Error& error) {
        if (error.code() == EAGAIN) return;
        if (error.code() == ECONNRESET) return on_hang_up();
        reply(nullptr, error.code(), error.what());
        if (error.code() != EMFILE) disconnect();
    } catch (const std::bad_alloc&) {
        disconnect();  // or the program would wait for ever
    }
}

void Session::on_hang_up() {
    if (!outlives_connection_ || !memory || !memory->space.exists()) return disconnect();
    if (!socket_) return;
    readable_.reset();
    socket_ = Fd();
    leave_once_memory_has_gone(1ms);
}

// With the socket closed, no event tells of an exec, so poll for the old address space to go. A
// copy that is under way can keep it for a moment.
void Session::leave_once_memory_has_gone(Duration next_look) {
    server.services.loop.after(next_look, [weak = weak_from_this(), next_look] {
        const auto session = weak.lock();
        if (!session || !session->memory) return;
        if (!session->memory->space.exists()) return session->disconnect();
        session->leave_once_memory_has_gone(std::min<Duration>(4 * next_look, 1s));
    });
}

void Session::on_process_end() {
    const auto keep = shared_from_this();
    process_end_.reset();
    outlives_connection_ = false;
    // A child may still have the connection, and be about to join the context.
    reap();
    release_memory();
}

void Session::execute(abi::Message message, const Deferred& deferred) {
    const CommandInfo* command = find_command(message.header.code);
    Call call{*this, std::move(message.descriptors)};
    try {
        if (const abi::Op op{message.header.code}; op >= abi::Op::first_cm) {
            const std::string answer = server.cm->serve(call, op, message.body);
            return reply(deferred, 0, answer, &call);
        }
        if (!command) fail(EOPNOTSUPP, "there is no command {}", message.header.code);
        if (command->who == CommandInfo::managers && !viewer.manages)
            fail(EPERM, "only root and the daemon's own user may manage its devices");
        if (context && !deferred && !command->verb.empty())
            server.services.faults.judge_call(command->verb, context->device.name());
        try {
            reply(deferred, 0, command->run(call, message.body), &call);
        } catch (const objects::Unresolved& unresolved) {
            await(unresolved.path, std::move(message), deferred);
        }
    } catch (const Blameless& error) {
        fail_command(deferred, command, error, abi::Blame::elsewhere);
    } catch (const Error& error) {
        fail_command(deferred, command, error, blame_for(error.code()));
    } catch (const std::bad_alloc&) {
        fail_command(deferred, command, Error(ENOMEM, "the daemon is out of memory"),
                     abi::Blame::elsewhere);
    } catch (const std::exception& error) {
        fail_command(deferred, command, Error(EIO, error.what()), abi::Blame::elsewhere);
    }
}

void Session::await(const addressing::Path& path, abi::Message message, Deferred deferred) {
    if (!deferred) {
        objects::Account::Claim descriptor = account->claim_descriptors(1);
        auto [theirs, ours] = Pipe::for_messages();
        deferred = std::make_shared<Deferral>(Deferral{std::move(descriptor), std::move(ours)});
        const Call notice{.session = *this, .lent = {theirs.get()}};
        reply(nullptr, EINPROGRESS, "", &notice);
        if (!context) return;
    }
    const auto resume = [weak = weak_from_this(), header = message.header,
                         body = std::move(message.body), path, deferred](bool reachable) {
        const auto session = weak.lock();
        if (!session || !session->context) return;
        if (reachable) return session->execute({header, body}, deferred);
        const wire::Envelope& to = path.envelope;
        const std::string reason =
            fmt::format("found no MAC for {}: neither it nor its gateway answered {}",
                        addressing::describe(to.destination, to.ethernet.vlan),
                        to.destination.is_ipv4() ? "ARP" : "neighbor discovery");
        session->fail_command(deferred, find_command(header.code), Error(ETIMEDOUT, reason),
                              abi::Blame::elsewhere);
    };
    context->device.stack().when_resolved(path, resume);
}

void Session::fail_command(const Deferred& deferred, const CommandInfo* command, const Error& error,
                           abi::Blame blame) {
    std::string text = error.what();
    if (text.empty()) return reply(deferred, error.code(), text);
    const bool is_verb = command && !command->verb.empty();
    if (is_verb && !error.names_call()) text = fmt::format("ibv_{}: {}", command->verb, text);
    if (context || is_verb) server.services.explanations.add(owner(), blame, text);
    reply(deferred, error.code(), text);
}

// A program that does not read its replies loses its connection.
void Session::reply(const Deferred& deferred, int error, std::string_view body, const Call* call) {
    std::vector<int> numbers;
    if (call) {
        numbers = call->lent;
        for (const Fd& descriptor : call->returned) numbers.push_back(descriptor.get());
    }
    if (reply_page.data() && !deferred) {
        auto& page = reply_page.as<abi::ReplyPage>();
        if (error == 0 && numbers.empty() && page.offer(std::as_bytes(std::span(body)))) return;
        page.decline();
    }
    try {
        abi::send_message((deferred ? deferred->socket : socket_).get(), error,
                          std::as_bytes(std::span(body)), numbers);
    } catch (const Error&) {
        if (!deferred) disconnect();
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

}  // namespace uroce::server
