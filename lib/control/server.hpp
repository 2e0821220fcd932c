// The control plane: devices, and the sessions that use them.
#pragma once

#include <deque>
#include <map>
#include <optional>

#include "control/cm_service.hpp"
#include "control/device.hpp"
#include "control/services.hpp"
#include "control/session.hpp"
#include "control/sysfs.hpp"

namespace uroce::control {

class Server {
public:
    struct Options {
        Fd listener;
        std::optional<gid_t> group;
        // How long to outlast the last client. For ever if unset.
        std::optional<Duration> linger;
        Fd capture;
    };

    // One attachment for each of the configuration's devices. The workers must not run yet.
    Server(Services& services, const config::Config& config, std::vector<Attachment> attachments,
           Options options);
    // Serves until the loop is stopped or the daemon has lingered, then ends every session.
    void run();

    // An empty name means the first.
    Device& device(std::string_view name);
    void add_fault(const fault::Rule& rule);
    void update_post_faults();
    worker::Capture::Id start_capture(Fd output, std::optional<unsigned> device);
    // The folder that stands in for /sys.
    const std::string& sysfs(bool with_fresh_counters);
    void forget(Session& session) { sessions.erase(&session); }

    Services& services;
    Accounts accounts;
    std::deque<Device> devices;
    std::optional<CmService> cm;  // set once the devices exist
    std::map<Session*, std::shared_ptr<Session>> sessions;

private:
    void accept();
    bool is_in_group(int socket) const;
    void update_sysfs();
    Time tick(Time now);

    Options options_;
    std::optional<EventLoop::Watch> listening_;
    Sysfs sysfs_;
    Time idle_deadline_ = kNever;
};

}  // namespace uroce::control
