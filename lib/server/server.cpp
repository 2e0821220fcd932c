#include "server/server.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <climits>

#include "base/random.hpp"
#include "base/text.hpp"
#include "objects/attributes.hpp"
#include "objects/context.hpp"
#include "server/descendants.hpp"

namespace uroce::server {
namespace {

using namespace std::chrono_literals;

// For whoever started the daemon to connect.
constexpr Duration kFirstClientTime = 10s;
constexpr Duration kCaptureInterval = 5ms;

void send_failure(int socket, int error, std::string_view reason) {
    abi::send_message(socket, error, std::as_bytes(std::span(reason)));
}

}  // namespace

Server::Server(objects::Services& services, const config::Config& config,
               std::vector<objects::Attachment> attachments, Options options)
    : services(services), options_(std::move(options)), mark_(mark_of(options_.listener)) {
    for (unsigned index = 0; index < attachments.size(); ++index)
        devices.emplace_back(services, index, config.devices[index], std::move(attachments[index]))
            .on_change = [this] { update_sysfs(); };
    for (worker::Worker& worker : services.workers)
        worker.publish_hints_in(services.life_sign.page().workers[worker.index]);
    cm.emplace(*this);
    update_sysfs();
    if (!sysfs_.failure().empty()) fail(EIO, "{}; set TMPDIR to another folder", sysfs_.failure());
    services.faults.seed(config.seed);
    for (const fault::Rule& rule : config.faults) add_fault(rule);
    if (options_.capture) {
        const auto explain = [this](int error) {
            return fmt::format("write the capture to {}: {}", options_.capture_name,
                               std::strerror(error));
        };
        start_capture(std::move(options_.capture), std::nullopt, [this, explain](int error) {
            capture_error_ = error;
            if (is_serving_) complain("dpdk-uroce", explain(error));
        });
        services.capture.flush();
        if (capture_error_) throw Error(capture_error_, explain(capture_error_));
    }

    listen(listening_, options_.listener, false);
    if (::geteuid() == 0) open_guest_socket();
    if (options_.linger) idle_deadline_ = Clock::now() + *options_.linger + kFirstClientTime;
    services.loop.add_ticker([this](Time now) { return tick(now); });
}

void Server::run() {
    is_serving_ = true;
    services.loop.run();
    // New clients start another daemon from here on.
    stop_listening();
    options_.listener = Fd();
    sessions.clear();
    cm->close_all();
    services.capture.drain();
}

abi::Hold::Reply Server::hold(Session& session, const abi::Hold& request) {
    session.holds = true;
    abi::Hold::Reply reply{.mark = options_.linger ? mark_ : 0};
    if (session.viewer.manages) set_text(reply.guest_socket, guest_path_);
    is_depended_on_ |= request.forbids_retiring || reply.guest_socket[0];
    return reply;
}

Fd Server::retire(const Session& asker) {
    const bool is_busy = std::ranges::any_of(
        sessions, [&](const auto& entry) { return entry.first != &asker && !entry.second->holds; });
    if (!options_.linger || !listening_ || is_depended_on_ || is_busy)
        fail(EBUSY, "the daemon is in use");
    stop_listening();
    services.loop.stop();
    return std::move(options_.listener);
}

objects::Device& Server::device(std::string_view name) {
    is_depended_on_ = true;
    std::string names;
    for (objects::Device& device : devices) {
        if (name.empty() || device.name() == name) return device;
        names += fmt::format("{}{}", names.empty() ? "" : ", ", device.name());
    }
    fail(ENODEV, "there is no device {}; the daemon has {}", quote(name), names);
}

void Server::add_fault(const fault::Rule& rule) {
    device(rule.device);
    const auto has_qp = [&](const objects::Device& device) {
        return rule.applies_to(device.name()) && device.qps.contains(rule.qpn.value_or(0));
    };
    if (rule.action == fault::Action::qp_error && rule.is_immediate() &&
        std::ranges::none_of(devices, has_qp))
        fail(ENOENT, "fault rule {}: there is no QP {} now; add nth=1 to wait for its first frame",
             quote(rule.text), *rule.qpn);

    services.faults.add(rule);
    update_post_faults();
    if (!rule.is_immediate()) return;
    for (objects::Device& device : devices)
        if (rule.applies_to(device.name()))
            device.apply({rule.action, rule.effect_time(), rule.qpn.value_or(0), 0, rule.text});
}

void Server::update_post_faults() {
    for (const objects::Device& device : devices)
        for (objects::Context* context : device.contexts) context->update_post_faults();
}

worker::Capture::Id Server::start_capture(Fd output, std::optional<unsigned> device,
                                          worker::Capture::OnFailure on_failure) {
    std::vector<std::string> names;
    names.reserve(devices.size());
    for (const objects::Device& each : devices) names.push_back(each.name());
    return services.capture.start(std::move(output), names, device, std::move(on_failure));
}

int Server::flush_capture() {
    services.capture.flush();
    return capture_error_;
}

const std::string& Server::sysfs(bool with_fresh_counters) {
    is_depended_on_ = true;
    if (with_fresh_counters || !sysfs_.failure().empty()) update_sysfs();
    return sysfs_.root();
}

void Server::update_sysfs() {
    std::vector<SysfsDevice> views;
    views.reserve(devices.size());
    for (objects::Device& device : devices)
        views.push_back({device.name(), device.index, device.guid, device.config.vendor_id,
                         device.config.part_id, objects::port_attributes(device),
                         objects::gid_table(device), device.config.interface, device.counters()});
    const bool was_whole = sysfs_.failure().empty();
    sysfs_.update(views);
    if (was_whole && !sysfs_.failure().empty())
        services.explanations.add({}, abi::Blame::elsewhere, sysfs_.failure());
}

// The socket's name is the secret. So its folder cannot be listed, and it is renamed after the
// bind, since /proc/net/unix shows the name that it was bound to.
void Server::open_guest_socket() {
    const std::string folder = sysfs_.root() + "/guest";
    const std::string bound = folder + "/new";
    const std::string action = "make a socket in " + folder;
    guest_path_ = fmt::format("{}/{:016x}{:016x}", folder, random_number(), random_number());
    check(::mkdir(folder.c_str(), 0700), action);
    guest_listener_ = abi::listen_on(bound);
    check(::rename(bound.c_str(), guest_path_.c_str()), action);
    check(::chmod(guest_path_.c_str(), 0666), action);
    check(::chmod(folder.c_str(), 0711), action);
    listen(listening_to_guests_, guest_listener_, true);
}

void Server::listen(std::optional<objects::EventLoop::Watch>& watch, const Fd& listener,
                    bool admits_anybody) {
    watch.emplace(services.loop, listener.get(), [this, &watch, &listener, admits_anybody] {
        accept(watch, listener, admits_anybody);
    });
}

void Server::stop_listening() {
    listening_.reset();
    listening_to_guests_.reset();
    guest_listener_ = Fd();
}

void Server::accept(std::optional<objects::EventLoop::Watch>& watch, const Fd& listener,
                    bool admits_anybody) {
    Fd socket(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!socket) {
        if (errno != EMFILE && errno != ENFILE && errno != ENOMEM) return;
        // The client waits in the queue until something has been freed.
        watch->set_events(0);
        return services.loop.after(20ms, [&watch] {
            if (watch) watch->set_events(EPOLLIN);
        });
    }
    const uid_t user = abi::peer_of(socket.get()).uid;
    const bool manages = user == ::geteuid() || user == 0;
    if (!manages && !admits_anybody && !is_in_group(socket.get()))
        return send_failure(socket.get(), EPERM, "the daemon does not serve this user");
    try {
        const auto session = std::make_shared<Session>(*this, socket, manages);
        sessions.emplace(session.get(), session);
    } catch (const Error& error) {
        send_failure(socket.get(), error.code(), error.what());
    }
}

bool Server::is_in_group(int socket) const {
    if (!options_.group) return false;
    std::vector<gid_t> groups(NGROUPS_MAX);
    auto size = static_cast<socklen_t>(groups.size() * sizeof(gid_t));
    check(::getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, groups.data(), &size), "read groups");
    groups.resize(size / sizeof(gid_t));
    groups.push_back(abi::peer_of(socket).gid);
    return std::ranges::count(groups, *options_.group) > 0;
}

// Returns whether a descendant of some `uroce run` is still alive.
bool Server::watch_descendant() {
    if (!descendant_) descendant_ = find_descendant(mark_);
    if (descendant_ && !descendant_end_)
        descendant_end_.emplace(services.loop, descendant_.get(), [this] {
            descendant_end_.reset();
            descendant_ = Fd();
        });
    return descendant_end_.has_value();
}

Time Server::tick(Time now) {
    const bool wanted = options_.linger && std::ranges::any_of(sessions, [](const auto& entry) {
                            return entry.second->keeps_daemon_alive();
                        });
    if (wanted) idle_deadline_ = kNever;
    if (!wanted && options_.linger && idle_deadline_ == kNever && !watch_descendant()) {
        idle_deadline_ = now + *options_.linger;
        is_depended_on_ = false;
    }
    if (now >= idle_deadline_) services.loop.stop();
    return services.capture.flush() ? now + kCaptureInterval : idle_deadline_;
}

}  // namespace uroce::server
