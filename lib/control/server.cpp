#include "control/server.hpp"

#include <climits>

#include <algorithm>

#include "base/text.hpp"
#include "control/attributes.hpp"
#include "control/context.hpp"

namespace uroce::control {
namespace {

using namespace std::chrono_literals;

// For whoever started the daemon to connect.
constexpr Duration kFirstClientTime = 10s;
constexpr Duration kCaptureInterval = 5ms;

void send_refusal(int socket, int error, std::string_view reason) {
    abi::send_message(socket, error, std::as_bytes(std::span(reason)));
}

}  // namespace

Server::Server(Services& services, const config::Config& config,
               std::vector<Attachment> attachments, Options options)
    : services(services), options_(std::move(options)) {
    for (unsigned index = 0; index < attachments.size(); ++index)
        devices
            .emplace_back(services, index, config.devices[index], config.fabric,
                          std::move(attachments[index]))
            .on_change = [this] { update_sysfs(); };
    cm.emplace(*this);
    update_sysfs();
    services.faults.seed(config.seed);
    for (const fault::Rule& rule : config.faults) add_fault(rule);
    if (options_.capture) start_capture(std::move(options_.capture), std::nullopt);

    listening_.emplace(services.loop, options_.listener.get(), [this] { accept(); });
    if (options_.linger) idle_deadline_ = Clock::now() + *options_.linger + kFirstClientTime;
    services.loop.add_ticker([this](Time now) { return tick(now); });
}

void Server::run() {
    services.loop.run();
    // New clients start another daemon from here on.
    listening_.reset();
    options_.listener = Fd();
    sessions.clear();
    cm->close_all();
    services.capture.flush();
}

Device& Server::device(std::string_view name) {
    std::string names;
    for (Device& device : devices) {
        if (name.empty() || device.name() == name) return device;
        names += fmt::format("{}{}", names.empty() ? "" : ", ", device.name());
    }
    fail(ENODEV, "there is no device {}; the daemon has {}", quote(name), names);
}

void Server::add_fault(const fault::Rule& rule) {
    device(rule.device);
    const auto has_qp = [&](const Device& device) {
        return rule.applies_to(device.name()) && device.qps.contains(rule.qpn.value_or(0));
    };
    if (rule.action == fault::Action::qp_error && rule.is_immediate() &&
        std::ranges::none_of(devices, has_qp))
        fail(ENOENT, "fault rule {}: there is no QP {} now; add nth=1 to wait for its first frame",
             quote(rule.text), *rule.qpn);

    services.faults.add(rule);
    update_post_faults();
    if (!rule.is_immediate()) return;
    for (Device& device : devices)
        if (rule.applies_to(device.name()))
            device.apply({rule.action, rule.effect_time(), rule.qpn.value_or(0), 0, rule.text});
}

void Server::update_post_faults() {
    for (const Device& device : devices)
        for (Context* context : device.contexts) context->update_post_faults();
}

worker::Capture::Id Server::start_capture(Fd output, std::optional<unsigned> device) {
    std::vector<std::string> names;
    names.reserve(devices.size());
    for (const Device& each : devices) names.push_back(each.name());
    return services.capture.start(std::move(output), names, device);
}

const std::string& Server::sysfs(bool with_fresh_counters) {
    if (with_fresh_counters) update_sysfs();
    return sysfs_.root();
}

void Server::update_sysfs() {
    std::vector<SysfsDevice> views;
    views.reserve(devices.size());
    for (Device& device : devices)
        views.push_back({device.name(), device.index, device.guid, device.config.vendor_id,
                         device.config.part_id, port_attributes(device), gid_table(device),
                         device.config.interface, device.counters()});
    sysfs_.update(views);
}

void Server::accept() {
    Fd socket(::accept4(options_.listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!socket) {
        if (errno != EMFILE && errno != ENFILE && errno != ENOMEM) return;
        // The client waits in the queue until something has been freed.
        listening_->set_events(0);
        return services.loop.after(20ms, [this] { listening_->set_events(EPOLLIN); });
    }
    const uid_t user = abi::peer_of(socket.get()).uid;
    const bool manages = user == ::geteuid() || user == 0;
    if (!manages && !is_in_group(socket.get()))
        return send_refusal(socket.get(), EPERM, "the daemon does not serve this user");
    try {
        const auto session = std::make_shared<Session>(*this, socket, manages);
        sessions.emplace(session.get(), session);
    } catch (const Error& error) {
        send_refusal(socket.get(), error.code(), error.what());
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

Time Server::tick(Time now) {
    const bool wanted = options_.linger && std::ranges::any_of(sessions, [](const auto& entry) {
                            return entry.second->keeps_daemon_alive();
                        });
    if (wanted) idle_deadline_ = kNever;
    if (!wanted && options_.linger && idle_deadline_ == kNever)
        idle_deadline_ = now + *options_.linger;
    if (now >= idle_deadline_) services.loop.stop();
    return services.capture.flush() ? now + kCaptureInterval : idle_deadline_;
}

}  // namespace uroce::control
